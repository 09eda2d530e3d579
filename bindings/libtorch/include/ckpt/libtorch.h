// TrainState adapters for LibTorch's modules, optimizers, schedulers, generators and tensors.
#pragma once

#include "ckpt/ckpt.h"
#include "ckpt/libtorch/group.h"
#include "ckpt/libtorch/load.h"
#include "ckpt/libtorch/modules.h"
#include "ckpt/libtorch/optimizers.h"
#include "ckpt/libtorch/random.h"
#include "ckpt/libtorch/schedulers.h"
#include "ckpt/libtorch/tensors.h"
