// Saves and restores raw buffers and non-tensor values. <ckpt/libtorch.h> adds LibTorch types.
#pragma once

#include "ckpt/checkpoint/buffer.h"
#include "ckpt/checkpoint/calls.h"
#include "ckpt/checkpoint/plain.h"
#include "ckpt/checkpoint/train_state.h"
#include "ckpt/formats/open.h"
#include "ckpt/manager/manager.h"
