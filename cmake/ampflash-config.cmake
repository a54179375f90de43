include(CMakeFindDependencyMacro)
find_dependency(CUDAToolkit 13.0)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/ampflash-targets.cmake")
