"""Code shared by the Lightning, Transformers and Accelerate integrations."""
