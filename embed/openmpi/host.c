/* Whether the plug-in can run in this Open MPI. Much of its interface is inline, so the
 * plug-in fits only the release series and the configuration whose headers it was built with. */
#include "pml_estafet.h"

#define TEXT(number) #number
#define SERIES(major, minor) TEXT(major) "." TEXT(minor) "."
#define BUILT_FOR SERIES(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION)
#define REBUILD "rebuild it with `cargo xtask install --prefix DIR --mpicc PATH` for this Open MPI's mpicc"

extern const char ompi_version_string[];

bool host_matches_build(void)
{
    if (strncmp(ompi_version_string, BUILT_FOR, strlen(BUILT_FOR)) != 0) {
        print_error("this plug-in was built for Open MPI " BUILT_FOR "%d and has been loaded by %s; " REBUILD,
                    OMPI_RELEASE_VERSION, ompi_version_string);
        return false;
    }
#define LAYOUT(type)                                                                                                   \
    {                                                                                                                  \
        OBJ_CLASS(type), sizeof(type)                                                                                  \
    }
    const struct {
        const opal_class_t *host;
        size_t ours;
    } layouts[] = {LAYOUT(ompi_request_t), LAYOUT(ompi_communicator_t), LAYOUT(ompi_datatype_t),  LAYOUT(ompi_proc_t),
                   LAYOUT(ompi_group_t),   LAYOUT(ompi_message_t),      LAYOUT(opal_free_list_t), LAYOUT(opal_mutex_t)};
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
        if (layouts[i].host->cls_sizeof == layouts[i].ours) continue;
        print_error("this plug-in was built for another configuration of Open MPI %s: %s has %zu bytes here and had "
                    "%zu; " REBUILD,
                    ompi_version_string, layouts[i].host->cls_name, layouts[i].host->cls_sizeof, layouts[i].ours);
        return false;
    }
    return true;
}

#if OMPI_MAJOR_VERSION >= 5

#include "ompi/runtime/params.h"
#include "opal/mca/accelerator/base/base.h"

/* So that an older host can load us, and be told why it is not supported. */
#pragma weak opal_accelerator_base_selected_component
#define ACCEPTS_GPU_BUFFERS                                                                                            \
    (strcmp(opal_accelerator_base_selected_component.base_version.mca_component_name, "null") != 0)
#define WITHOUT_GPU "accelerator null"

#else

extern bool opal_cuda_support;
#define ACCEPTS_GPU_BUFFERS opal_cuda_support
#define WITHOUT_GPU "opal_cuda_support 0"

#endif

bool host_features_are_supported(void)
{
#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
#pragma weak ompi_ftmpi_enabled
    if (ompi_ftmpi_enabled) {
        print_error("Estafet cannot revoke communicators; leave out `--with-ft`, or run without Estafet");
        return false;
    }
#endif
    /* A plain copy of device memory would crash, or worse. */
    if (ACCEPTS_GPU_BUFFERS)
        print_error("this Open MPI accepts GPU buffers, and Estafet cannot move them; if the program passes none, "
                    "add `--mca " WITHOUT_GPU "`");
    return !ACCEPTS_GPU_BUFFERS;
}
