include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.17.0 FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

function(add_suite folder library)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE ${library} GTest::gmock_main)
  add_test(NAME ${folder} COMMAND ${folder}_tests)
endfunction()

add_suite(attention ampflash_kernels)
add_suite(engine ampflash_engine)

if(AMPFLASH_STRICT)
  add_test(NAME kernel_limits COMMAND "${Python_EXECUTABLE}" -m pytest -q "${CMAKE_CURRENT_SOURCE_DIR}/test_kernel_limits.py")
  list(JOIN strict_cuda " " strict_flags)
  set_tests_properties(kernel_limits PROPERTIES ENVIRONMENT
                       "NVCC=${CMAKE_CUDA_COMPILER};STRICT_FLAGS=${strict_flags};PTX_FOLDER=${CMAKE_BINARY_DIR}/ptx")
endif()
