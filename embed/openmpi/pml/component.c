/* Loading, start-up and shutdown. */
#include "request.h"

#include <dlfcn.h>

estafet_endpoint *endpoint;
bool finalizing;

#define NAME(tag, name) [-1 - MCA_COLL_BASE_TAG_##tag] = "MPI_" #name
static const char *const tag_names[] = {NAME(ALLGATHER, Allgather),
                                        NAME(ALLGATHERV, Allgatherv),
                                        NAME(ALLREDUCE, Allreduce),
                                        NAME(ALLTOALL, Alltoall),
                                        NAME(ALLTOALLV, Alltoallv),
                                        NAME(ALLTOALLW, Alltoallw),
                                        NAME(BARRIER, Barrier),
                                        NAME(BCAST, Bcast),
                                        NAME(EXSCAN, Exscan),
                                        NAME(GATHER, Gather),
                                        NAME(GATHERV, Gatherv),
                                        NAME(REDUCE, Reduce),
                                        NAME(REDUCE_SCATTER, Reduce_scatter),
                                        NAME(REDUCE_SCATTER_BLOCK, Reduce_scatter_block),
                                        NAME(SCAN, Scan),
                                        NAME(SCATTER, Scatter),
                                        NAME(SCATTERV, Scatterv)};

static int register_all(void)
{
    register_params();
    register_counters();
    register_queues("estafet");
    return OMPI_SUCCESS;
}

static bool open_endpoint(void)
{
    /* This file is PREFIX/lib/LAYOUT/mca_pml_estafet.so. */
    Dl_info self;
    char prefix[PATH_MAX] = "";
    const char *slash = dladdr(&endpoint, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (slash) snprintf(prefix, sizeof prefix, "%.*s/../..", (int)(slash - self.dli_fname), self.dli_fname);

    const estafet_launcher launcher = host_as_launcher(&(job_name_t){0});
    estafet_setting settings[MOST_SETTINGS];
    const estafet_options options = {.version = ESTAFET_API_VERSION,
                                     .launcher = &launcher,
                                     .settings = settings,
                                     .setting_count = collect_settings(settings),
                                     .prefix = prefix,
                                     .variable_prefix = "OMPI_MCA_pml_estafet_",
                                     .host_progress = drive_host,
                                     .tag_names = tag_names,
                                     .tag_name_count = sizeof tag_names / sizeof *tag_names};
    if (estafet_open(&options, &endpoint) != ESTAFET_OK)
        print_error("rank %u: %s", launcher.rank, estafet_last_error());
    return endpoint != NULL;
}

static int enable(bool on)
{
    if (!on) return OMPI_SUCCESS;
    const char *problem = check_predefined_objects();
    if (problem != NULL) {
        print_error("%s", problem);
        return OMPI_ERROR;
    }
    hook_waits();
    return requests_init();
}

static int progress(void)
{
    return estafet_poll(endpoint);
}

static int dump(ompi_communicator_t *comm, int verbose)
{
    (void)comm, (void)verbose;
    return OMPI_ERR_NOT_SUPPORTED;
}

#if OMPI_MAJOR_VERSION >= 5
/* `init` has refused --with-ft. Without it a revocation is only a mark, which Open MPI's own calls check. */
static int revoke_comm(ompi_communicator_t *comm, bool collectives_only)
{
#if OPAL_ENABLE_FT_MPI
    if (comm->c_flags & OMPI_COMM_INTER) revoke_comm(comm->c_local_comm, collectives_only);
    comm->coll_revoked = true;
    comm->comm_revoked |= !collectives_only;
#else
    (void)comm, (void)collectives_only;
#endif
    return OMPI_SUCCESS;
}
#endif

static mca_pml_base_module_t *make_module(void)
{
    static mca_pml_base_module_t module;
    module.pml_add_procs = add_procs;
    module.pml_del_procs = del_procs;
    module.pml_enable = enable;
    module.pml_progress = progress;
    module.pml_add_comm = add_comm;
    module.pml_del_comm = del_comm;
    module.pml_start = start_requests;
    module.pml_dump = dump;
    module.pml_max_contextid = MOST_CONTEXTS;
    module.pml_max_tag = INT_MAX;
#if OMPI_MAJOR_VERSION >= 5
    module.pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID;
    module.pml_revoke_comm = revoke_comm;
#endif
    provide_sends(&module);
    provide_receives(&module);
    return &module;
}

static mca_pml_base_module_t *init(int *priority, bool progress_threads, bool mpi_threads)
{
    /* Open MPI considers only the PMLs that it knows or that the user has named. */
    *priority = 100;
    const char *problem = check_library();
    if (problem != NULL) print_error("%s", problem);
    if (problem != NULL || !gpu_init() || !errors_init() || !peers_init() || !open_endpoint()) return NULL;
    finalizing = false;
    /* The host's own windows need its transports, which 5.0 leaves to ob1 to start. */
    if (OMPI_MAJOR_VERSION >= 5) mca_bml_base_init(progress_threads, mpi_threads);
    /* Tools ask for them by ob1's names, and ob1's own, if it has been loaded, would misread our communicators. */
    register_queues("ob1");
    datatypes_init();
    return make_module();
}

static int finalize(void)
{
    if (endpoint == NULL) return OMPI_SUCCESS;
    finalizing = true;
    unhook_waits();
    estafet_close(endpoint);
    endpoint = NULL;
    requests_fini();
    peers_fini();
    errors_fini();
    gpu_fini();
    return OMPI_SUCCESS;
}

EXPORTED mca_pml_base_component_t mca_pml_estafet_component;
mca_base_component_t *const component = &mca_pml_estafet_component.pmlm_version;

static __attribute__((constructor)) void define_component(void)
{
    name_component(component, "ompi", "pml", 2, OMPI_MAJOR_VERSION >= 5 ? 1 : 0);
    component->mca_register_component_params = register_all;
    mca_pml_estafet_component.pmlm_init = init;
    mca_pml_estafet_component.pmlm_finalize = finalize;
}
