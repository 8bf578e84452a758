include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/detddp)
get_target_property(library_type detddp TYPE)
set_target_properties(detddp PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS detddp EXPORT detddp_targets)
install(DIRECTORY include/detddp TYPE INCLUDE)
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
if(DETDDP_BUILD_TOOL)
  set_target_properties(detddp_tool PROPERTIES
    INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS detddp_tool)
endif()

install(EXPORT detddp_targets NAMESPACE detddp:: FILE detddpTargets.cmake DESTINATION ${package_folder})
configure_file(cmake/detddpConfig.cmake.in detddpConfig.cmake @ONLY)
# Later releases keep earlier programs working.
write_basic_package_version_file(detddpConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/detddpConfig.cmake ${PROJECT_BINARY_DIR}/detddpConfigVersion.cmake
        DESTINATION ${package_folder})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME detddp-${PROJECT_VERSION}-libtorch-${Torch_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_SOURCE_GENERATOR "")
  include(CPack)
endif()
