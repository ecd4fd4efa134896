// Activation checkpointing for libtorch. Header-only; needs C++20 and links to torch_cpu and c10.
//
//   autoremat::Module              runs a model that `autoremat.export` planned and wrote out
//   autoremat::checkpoint          recomputes a function that is written in C++
//   autoremat::measure_peak_bytes  reads the peak of some work from the allocator
#pragma once

#include "checkpoint.h"
#include "module.h"
#include "peak.h"
