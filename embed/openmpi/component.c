/* Loading, start-up and shutdown. */
#include "request.h"

#include <dlfcn.h>
#include <limits.h>

#if OMPI_MAJOR_VERSION >= 5
#define PML_VERSION MCA_PML_BASE_VERSION_2_1_0
#else
#define PML_VERSION MCA_PML_BASE_VERSION_2_0_0
#endif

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
    /* This file is PREFIX/lib/openmpiN/mca_pml_estafet.so. */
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
    if (OMPI_COMM_IS_INTER(comm)) revoke_comm(comm->c_local_comm, collectives_only);
    comm->coll_revoked = true;
    comm->comm_revoked |= !collectives_only;
#else
    (void)comm, (void)collectives_only;
#endif
    return OMPI_SUCCESS;
}
#endif

static mca_pml_base_module_t module = {
    .pml_add_procs = add_procs,
    .pml_del_procs = del_procs,
    .pml_enable = enable,
    .pml_progress = progress,
    .pml_add_comm = add_comm,
    .pml_del_comm = del_comm,
    .pml_irecv_init = pml_irecv_init,
    .pml_irecv = pml_irecv,
    .pml_recv = pml_recv,
    .pml_isend_init = pml_isend_init,
    .pml_isend = pml_isend,
    .pml_send = pml_send,
    .pml_iprobe = pml_iprobe,
    .pml_probe = pml_probe,
    .pml_start = start_requests,
    .pml_improbe = pml_improbe,
    .pml_mprobe = pml_mprobe,
    .pml_imrecv = pml_imrecv,
    .pml_mrecv = pml_mrecv,
    .pml_dump = dump,
    .pml_max_contextid = MOST_CONTEXTS,
    .pml_max_tag = INT_MAX,
#if OMPI_MAJOR_VERSION >= 5
    .pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID,
    .pml_revoke_comm = revoke_comm,
#endif
};

static mca_pml_base_module_t *init(int *priority, bool progress_threads, bool mpi_threads)
{
    (void)progress_threads, (void)mpi_threads;
    /* Open MPI considers only the PMLs that it knows or that the user has named. */
    *priority = 100;
    if (!host_matches_build() || !host_features_are_supported() || !open_endpoint()) return NULL;
    finalizing = false;
    /* Tools ask for them by ob1's names, and ob1's own, if it has been loaded, would misread our communicators. */
    register_queues("ob1");
    errors_init();
    datatypes_init();
    peers_init();
    return &module;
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
    return OMPI_SUCCESS;
}

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_estafet_component = {
    .pmlm_version = {PML_VERSION, .mca_component_name = "estafet",
                     MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
                     .mca_register_component_params = register_all},
    .pmlm_init = init,
    .pmlm_finalize = finalize,
};

mca_pml_base_component_t *const component = &mca_pml_estafet_component;
