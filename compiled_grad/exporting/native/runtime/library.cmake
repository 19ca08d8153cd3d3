# Written by compiled_grad. Use it with add_subdirectory(DIR) and target_link_libraries(app PRIVATE $name).
cmake_minimum_required(VERSION 3.16)
project($name C)

find_package(Threads REQUIRED)
set(objects $objects)
set_source_files_properties($${objects} PROPERTIES EXTERNAL_OBJECT TRUE)
add_library($name STATIC $name.c $${objects})
set_target_properties($name PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features($name PRIVATE c_std_99)
target_include_directories($name INTERFACE $${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries($name PUBLIC Threads::Threads)
