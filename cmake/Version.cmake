file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/../include/opsmith/version.h version_line REGEX "version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
