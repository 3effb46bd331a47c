cmake_minimum_required(VERSION 3.18)
project(elfprobe C)

# Plain C without Python.h, loaded by ctypes, so that one wheel serves every Python.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_options(-O2 -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion)

function(add_native_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX libelfprobe_)
  install(TARGETS ${name} DESTINATION elfprobe/lib)
endfunction()

add_native_library(cubin native/cubin/kernels.c)
add_native_library(strings native/strings/gather.c)
file(GLOB dwarf_sources native/dwarf/*.c)
add_native_library(dwarf ${dwarf_sources})
