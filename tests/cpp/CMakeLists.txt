include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.17.0 FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

function(add_suite folder library)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE ${library} GTest::gmock_main)
  target_precompile_headers(${folder}_tests PRIVATE ${standard_headers} <random> <gmock/gmock.h>)
  add_test(NAME ${folder} COMMAND ${folder}_tests)
endfunction()

add_suite(attention ampflash_kernels)
add_suite(engine ampflash_engine)

if(AMPFLASH_RECORD)
  # Without -B, a new __pycache__ would look like a change of the sources to scripts/install.sh.
  add_test(NAME compiler_output COMMAND "${Python_EXECUTABLE}" -B -m pytest -q "${CMAKE_CURRENT_SOURCE_DIR}/test_compiler_output.py")
  set_tests_properties(compiler_output PROPERTIES ENVIRONMENT
                       "CXX=${CMAKE_CXX_COMPILER};NVCC=${CMAKE_CUDA_COMPILER};BUILD_FOLDER=${CMAKE_BINARY_DIR}")
endif()

# The examples see only the installed package, as a user's program would.
set(installed "${CMAKE_CURRENT_BINARY_DIR}/installed")
set(examples "${CMAKE_CURRENT_BINARY_DIR}/examples")
add_test(NAME package_install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --component cpp --prefix "${installed}")
add_test(NAME package_examples
         COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${PROJECT_SOURCE_DIR}/examples" "${examples}"
                 --build-generator "${CMAKE_GENERATOR}" --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
                 --build-options "-DCMAKE_PREFIX_PATH=${installed}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                 "-DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/.." "-DCUDA_CUDART=${CUDA_CUDART}")
set_tests_properties(package_install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(package_examples PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP examples)

function(add_example name output)
  add_test(NAME package_${name} COMMAND "${examples}/${name}")
  set_tests_properties(package_${name} PROPERTIES FIXTURES_REQUIRED examples PASS_REGULAR_EXPRESSION "^${output}$")
endfunction()

# The example's outputs are means of positions: 0 to 12 gives 6, 0 to 13 gives 6.5, and so on.
add_example(attention "causal: 6 6.5 7 7.5\nnon-causal: 7.5 7.5 7.5 7.5\n")
add_example(generate "12 tokens:[ 0-9]+\nwith prompt lookup: the same\n")
