# A user's project: one program, as C and as C++, on each of the installed libraries.
cmake_minimum_required(VERSION 3.20)
project(user C CXX)

find_package(halftile 0.1 REQUIRED)

configure_file(user.c user.cpp COPYONLY)
foreach(library halftile static)
  add_executable(user_c_${library} user.c)
  add_executable(user_cpp_${library} user.cpp)
  target_link_libraries(user_c_${library} halftile::${library})
  target_link_libraries(user_cpp_${library} halftile::${library})
endforeach()
