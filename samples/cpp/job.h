// Joins a job started by torchrun or srun, like init_process_group() in Python.
#pragma once

#include <ckpt/doctor/preflight.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#ifdef USE_C10D_NCCL
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

struct Job {
  int rank = 0;
  int size = 1;
  c10::Device device = c10::kCPU;
  c10::intrusive_ptr<c10d::Store> store;
  c10::intrusive_ptr<c10d::Backend> backend;

  void all_reduce(const at::Tensor& tensor) const {
    std::vector tensors{tensor};
    backend->allreduce(tensors)->wait();
  }
};

inline std::string get_env(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline c10::intrusive_ptr<c10d::Store> create_store(int rank, int size) {
  if (size == 1) return c10::make_intrusive<c10d::HashStore>();
  if (get_env("MASTER_ADDR").empty() || get_env("MASTER_PORT").empty()) {
    throw std::runtime_error("Set MASTER_ADDR to rank 0's host, and MASTER_PORT to a free port.");
  }
  c10d::TCPStoreOptions options;
  options.port = std::stoi(get_env("MASTER_PORT"));
  options.isServer = rank == 0 && get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  // torchrun's store outlives a restart of the ranks.
  return c10::make_intrusive<c10d::PrefixStore>(
      "attempt" + get_env("TORCHELASTIC_RESTART_COUNT"),
      c10::make_intrusive<c10d::TCPStore>(get_env("MASTER_ADDR"), options));
}

/// Uses NCCL on this rank's GPU if GPUs are available, and Gloo on the CPU otherwise.
inline Job join_job([[maybe_unused]] bool cpu_only) {
#ifdef USE_C10D_NCCL
  const bool on_gpus = !cpu_only && at::hasCUDA();
#else
  const bool on_gpus = false;
#endif
  // Reports a misconfigured launch instead of hanging, and finds this process's rank and GPU.
  const ckpt::doctor::Report report =
      ckpt::doctor::check_launch({.device = on_gpus ? "cuda" : "cpu"});
  report.require_ok();
  for (const auto& warning : report.findings) std::fprintf(stderr, "%s\n", warning.text().c_str());

  Job job{
      report.rank, report.world_size, c10::kCPU, create_store(report.rank, report.world_size), {}};
#ifdef USE_C10D_NCCL
  if (on_gpus) {
    if (!report.gpu) {
      throw std::runtime_error("Several GPUs are visible. Set LOCAL_RANK to select one.");
    }
    job.device = {c10::kCUDA, static_cast<c10::DeviceIndex>(*report.gpu)};
    c10::cuda::set_device(job.device.index());
    job.backend = c10::make_intrusive<Nccl>(job.store, job.rank, job.size);
    job.backend->setBoundDeviceId(job.device);
    return job;
  }
#endif
  using Gloo = c10d::ProcessGroupGloo;
  job.backend =
      c10::make_intrusive<Gloo>(job.store, job.rank, job.size, Gloo::Options::create_default());
  return job;
}
