// Paged attention on raw pointers, for the CPU and CUDA. Link ampflash::kernels; docs/cpp.md lists what is public.
#pragma once

#include "core/numbers.h"
#include "kernels/cpu/attention.h"
#include "kernels/cuda/attention/attention.h"
