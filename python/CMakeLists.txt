# The extension module halftile._native. pyproject.toml turns it on.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import numpy; print(numpy.get_include(), end='')"
  OUTPUT_VARIABLE numpy_include COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS src/*.c)
# One build serves every Python from 3.11, except a free-threaded one, which lacks that stable ABI.
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  Python_add_library(_native MODULE WITH_SOABI ${sources})
else()
  Python_add_library(_native MODULE ${sources})
  target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000)
  set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
endif()
target_include_directories(_native SYSTEM PRIVATE ${numpy_include})
target_compile_options(_native PRIVATE -O2 -fno-plt)
# A small call is mostly short functions from different files.
include(CheckIPOSupported)
check_ipo_supported(RESULT can_inline_across_files)
set_target_properties(_native PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${can_inline_across_files})
target_link_libraries(_native PRIVATE halftile::static ${CMAKE_DL_LIBS})
# A host program's own libhalftile must not stand in for the copy inside the module.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

install(TARGETS _native LIBRARY DESTINATION halftile)
