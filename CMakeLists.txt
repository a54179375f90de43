# Older releases of CMake silently drop C++20 when they call nvcc.
cmake_minimum_required(VERSION 3.28)

# Each entry is what follows nvcc's -gencode. No entry names a newer instruction set than Ampere's; the PTX serves
# later cards.
set(AMPFLASH_GENCODE
    "arch=compute_80,code=sm_80" "arch=compute_86,code=sm_86" "arch=compute_86,code=sm_89"
    "arch=compute_86,code=compute_86"
    CACHE STRING "GPU code to generate")
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug")
option(AMPFLASH_PYTHON "Build the Python module" ON)
option(AMPFLASH_TESTS "Build the C++ tests and benchmarks" OFF)
option(AMPFLASH_RECORD "Save the compilers' warnings and PTX, for the tests to check" OFF)

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(ampflash VERSION ${version} LANGUAGES CXX)

include(cmake/nvcc.cmake)
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(CUDAToolkit 13.0 REQUIRED)
find_package(Threads REQUIRED)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi>")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
foreach(gencode IN LISTS AMPFLASH_GENCODE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=${gencode}>")
endforeach()
if(AMPFLASH_RECORD)
  foreach(language CXX CUDA)
    list(PREPEND CMAKE_${language}_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/cmake/record-compile.sh")
  endforeach()
endif()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/core/*.cpp src/kernels/*.cpp src/kernels/*.cu)
add_library(ampflash_kernels STATIC ${kernel_sources})
target_include_directories(ampflash_kernels PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>")
target_compile_features(ampflash_kernels INTERFACE cxx_std_20)
target_link_libraries(ampflash_kernels PUBLIC CUDA::cudart_static Threads::Threads)

# Every other folder of src/ belongs to the engine, except the Python bindings.
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
list(REMOVE_ITEM engine_sources ${kernel_sources} ${binding_sources})
add_library(ampflash_engine STATIC ${engine_sources})
target_link_libraries(ampflash_engine PUBLIC ampflash_kernels ${CMAKE_DL_LIBS})
# Parsing these takes about a third of each file's compile time.
set(standard_headers <algorithm> <chrono> <cmath> <functional> <map> <memory> <mutex> <optional> <ranges> <span>
                     <sstream> <string> <thread> <variant> <vector>)
target_precompile_headers(ampflash_engine PRIVATE ${standard_headers})

if(AMPFLASH_PYTHON)
  # scikit-build-core asks for the stable ABI on Python 3.12 and newer. Without that component nanobind ignores the flag.
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_native PRIVATE ampflash_engine)
  target_precompile_headers(_native PRIVATE <nanobind/nanobind.h> ${standard_headers})
  install(TARGETS _native LIBRARY DESTINATION ampflash COMPONENT python)
endif()

include(cmake/package.cmake)

if(AMPFLASH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  foreach(name linear experts)
    add_executable(${name}_benchmark benchmarks/${name}.cpp)
    target_link_libraries(${name}_benchmark PRIVATE ampflash_engine)
  endforeach()
endif()
