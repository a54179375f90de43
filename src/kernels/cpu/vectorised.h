#pragma once

// Compiles a function with and without AVX2, and picks a version at run time. The target x86-64-v3 also has fused
// multiply-adds, but GCC 11 (Ubuntu 22.04) cannot dispatch on it, and so gets plain AVX2.
#if defined(__clang__) || __GNUC__ >= 12
#define AMPFLASH_VECTORISED [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define AMPFLASH_VECTORISED [[gnu::target_clones("avx2", "default")]]
#endif
