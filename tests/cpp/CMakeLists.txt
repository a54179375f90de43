include(FetchContent)
FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.17.0 FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB attention_tests CONFIGURE_DEPENDS attention/*.cpp)
if(attention_tests)
  add_executable(attention_tests ${attention_tests})
  target_link_libraries(attention_tests PRIVATE ampflash_kernels GTest::gtest_main)
endif()

file(GLOB engine_tests CONFIGURE_DEPENDS engine/*.cpp)
add_executable(engine_tests ${engine_tests})
target_link_libraries(engine_tests PRIVATE ampflash_engine GTest::gmock_main)
