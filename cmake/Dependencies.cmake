# Names all missing dependencies at once, with the command that installs them. It needs no compiler,
# so it comes before the languages are enabled.

block()
  set(missing "")
  if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
    find_program(compiler NAMES c++ g++ clang++ NO_CACHE)
    if(NOT compiler)
      list(APPEND missing g++)
    endif()
  endif()

  set(python_headers "")
  if(MUSTER_PYTHON)
    find_package(Python QUIET COMPONENTS Interpreter)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig as s; print(s.get_path('include'))"
                    OUTPUT_VARIABLE python_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()

  file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/dependencies.txt lines REGEX "^[A-Z]")
  foreach(line IN LISTS lines)
    separate_arguments(fields UNIX_COMMAND ${line})
    list(POP_FRONT fields part package sign)
    unset(found)
    if(NOT MUSTER_${part})
      continue()
    elseif(sign MATCHES "\\.")
      find_file(found ${sign} HINTS ${python_headers} ${GRPC_PROTO_DIR} PATHS /usr/share/grpc-proto
                ENV CPATH NO_CACHE)
    else()
      find_program(found ${sign} NO_CACHE)
    endif()
    if(NOT found)
      list(APPEND missing ${package})
    endif()
  endforeach()

  if(missing)
    list(JOIN missing " " missing)
    message(FATAL_ERROR "Muster's build needs more packages. On Debian or Ubuntu, run:\n"
                        "  sudo apt-get install ${missing}\n"
                        "Elsewhere, install their equivalents, or name them in CMAKE_PREFIX_PATH.")
  endif()
endblock()
