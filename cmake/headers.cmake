# Copies the public headers, and under detail/ those of src/ that they reach. Includes get that folder's full name, so
# that a program's own core/errors.h cannot be taken for ours.

function(copy_header from to source destination)
  file(READ "${from}" text)
  string(REGEX MATCHALL "#include \"[^\"]+" includes "${text}")
  string(REPLACE "#include \"" "#include \"ampflash/detail/" text "${text}")
  file(WRITE "${to}" "${text}")
  list(TRANSFORM includes REPLACE "#include \"" "")
  foreach(name IN LISTS includes)
    if(NOT EXISTS "${destination}/detail/${name}")
      copy_header("${source}/src/${name}" "${destination}/detail/${name}" "${source}" "${destination}")
    endif()
  endforeach()
endfunction()

function(gather_headers source destination)
  file(REMOVE_RECURSE "${destination}")
  file(GLOB public RELATIVE "${source}/include/ampflash" "${source}/include/ampflash/*.h")
  foreach(name IN LISTS public)
    copy_header("${source}/include/ampflash/${name}" "${destination}/${name}" "${source}" "${destination}")
  endforeach()
endfunction()
