#pragma once

// Compiles a function twice, and picks the one that the processor can run. GCC 11, which Ubuntu 22.04 has, cannot pick
// by level, and so goes without fused multiply-adds.
#if defined(__clang__) || __GNUC__ >= 12
#define AMPFLASH_VECTORISED [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define AMPFLASH_VECTORISED [[gnu::target_clones("avx2", "default")]]
#endif
