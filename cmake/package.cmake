# What `cmake --install` gives C++ programs: two static libraries, their headers, and find_package(ampflash).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/ampflash")

set_target_properties(ampflash_kernels PROPERTIES EXPORT_NAME kernels)
set_target_properties(ampflash_engine PROPERTIES EXPORT_NAME engine)
install(TARGETS ampflash_kernels ampflash_engine EXPORT ampflash INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT ampflash NAMESPACE ampflash:: FILE ampflash-targets.cmake DESTINATION "${config_folder}")

set(version_file "${PROJECT_BINARY_DIR}/ampflash-config-version.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY SameMinorVersion)
install(FILES cmake/ampflash-config.cmake "${version_file}" DESTINATION "${config_folder}")
install(FILES LICENSE TYPE DOC)

set(headers "${PROJECT_BINARY_DIR}/headers")
install(CODE "include(\"${PROJECT_SOURCE_DIR}/cmake/headers.cmake\")
  gather_headers(\"${PROJECT_SOURCE_DIR}\" \"${headers}/ampflash\")")
install(DIRECTORY "${headers}/ampflash" TYPE INCLUDE)
