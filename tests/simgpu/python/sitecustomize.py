"""Installs simgpu_copy in every Python process under simgpu, once that process imports torch."""

import importlib.machinery
import sys


class TorchImportHook:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute_module = spec.loader.exec_module

            def execute_and_patch(module):
                execute_module(module)
                importlib.import_module("simgpu_copy").install_patch()

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, TorchImportHook())
