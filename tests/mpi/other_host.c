/* Preloaded, it makes Debian's Open MPI look like another to the plug-in. TEST_HOST says which. */
#include "ompi_config.h"

#include <dlfcn.h>

#include "ompi/request/request.h"

/* This takes the place of the library's own. */
char ompi_version_string[16] = "4.1.4";

/* Open MPI calls it just before it starts the PML. */
int mca_pml_base_select(bool progress_threads, bool mpi_threads)
{
    extern bool opal_cuda_support;
    const char *host = getenv("TEST_HOST");
    if (strcmp(host, "newer") == 0) strcpy(ompi_version_string, "5.0.7");
    if (strcmp(host, "debug") == 0) ompi_request_t_class.cls_sizeof += 24;
    if (strcmp(host, "cuda") == 0) opal_cuda_support = true;
    int (*select_pml)(bool, bool) = dlsym(RTLD_NEXT, "mca_pml_base_select");
    return select_pml(progress_threads, mpi_threads);
}
