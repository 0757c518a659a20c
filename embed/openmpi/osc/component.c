/* Selection, and making and freeing windows. */
#include "osc.h"

EXPORTED ompi_osc_base_component_t mca_osc_estafet_component;

/* Above all of the host's. */
static int priority = 110;

/* MPI has classes for the program's own mistakes. A program that handles them has no use for a message. */
int window_error(const ompi_win_t *win, estafet_code code)
{
    if (code != ESTAFET_OUT_OF_RANGE && code != ESTAFET_WRONG_EPOCH && code != ESTAFET_MISUSE)
        return error_code_of_call(code);
    if (win->error_handler == &ompi_mpi_errors_are_fatal) print_error("%s", estafet_last_error());
    return code == ESTAFET_OUT_OF_RANGE  ? MPI_ERR_RMA_RANGE
           : code == ESTAFET_WRONG_EPOCH ? MPI_ERR_RMA_SYNC
                                         : MPI_ERR_ARG;
}

static bool is_gpu_memory(const void *base, size_t len)
{
    return is_on_gpu((data_t){base, len, &ompi_mpi_byte});
}

static int attach(ompi_win_t *win, void *base, size_t len)
{
    if (is_gpu_memory(base, len)) {
        print_error("GPU memory cannot be attached to one of Estafet's windows; add `--mca osc ^estafet`");
        return MPI_ERR_RMA_ATTACH;
    }
    return result_on(win, estafet_attach(window_of(win), (estafet_block){base, len})) ? MPI_ERR_RMA_ATTACH
                                                                                      : OMPI_SUCCESS;
}

static int detach(ompi_win_t *win, const void *base)
{
    return result_on(win, estafet_detach(window_of(win), base));
}

static int free_window(ompi_win_t *win)
{
    module_t *module = (module_t *)win->w_osc_module;
    const int error = result_on(win, estafet_free_window(module->window));
    /* The host takes it out of its table even after an error. */
    __atomic_sub_fetch(&quiet_windows, module->is_counted, __ATOMIC_RELAXED);
    module->is_counted = false;
    if (error != OMPI_SUCCESS) return error;
    release(module->comm);
    free(module);
    return OMPI_SUCCESS;
}

static int query(ompi_win_t *win, void **base, size_t len, int unit, ompi_communicator_t *comm, opal_info_t *info,
                 int flavor)
{
    (void)win, (void)unit, (void)info;
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE || flavor == MPI_WIN_FLAVOR_DYNAMIC) return priority;
    if (flavor != MPI_WIN_FLAVOR_CREATE) return -1;
    /* All ranks must choose alike. After a failure here, `select_window` fails too. */
    uint8_t any_on_gpu = is_gpu_memory(*base, len);
    const estafet_block flag = {&any_on_gpu, 1};
    const estafet_reduction either = {ESTAFET_OP_BIT_OR, ESTAFET_NUMBER_UNSIGNED, .element_len = 1};
    return estafet_allreduce(team_of(comm), &either, flag, flag) == ESTAFET_OK && any_on_gpu ? -1 : priority;
}

static int select_window(ompi_win_t *win, void **base, size_t len, int unit, ompi_communicator_t *comm,
                         opal_info_t *info, int flavor, int *model)
{
    (void)info;
    module_t *module = calloc(1, sizeof *module);
    if (module == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    estafet_window_options options = {ESTAFET_WINDOW_DYNAMIC, (uint32_t)unit, {NULL, len}, apply_update, NULL};
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE) options.flavor = ESTAFET_WINDOW_ALLOCATED;
    if (flavor == MPI_WIN_FLAVOR_CREATE) {
        options.flavor = ESTAFET_WINDOW_GIVEN;
        /* Programs give a length with MPI_BOTTOM, and then expose nothing there. */
        options.memory = (estafet_block){*base, *base ? len : 0};
    }
    const estafet_code code = estafet_create_window(team_of(comm), &options, &module->window);
    if (code != ESTAFET_OK) {
        free(module);
        return error_code_of_call(code);
    }
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE) *base = estafet_window_memory(module->window).data;
    module->super.osc_win_attach = attach;
    module->super.osc_win_detach = detach;
    module->super.osc_free = free_window;
    provide_operations(&module->super);
    provide_epochs(&module->super);
    module->comm = comm;
    retain(comm);
    module->is_counted = true;
    __atomic_add_fetch(&quiet_windows, 1, __ATOMIC_RELAXED);
    win->w_osc_module = &module->super;
    *model = MPI_WIN_UNIFIED;
    return OMPI_SUCCESS;
}

static int register_all(void)
{
    return register_priority(&mca_osc_estafet_component.osc_version, &priority);
}

static int init(bool progress_threads, bool mpi_threads)
{
    (void)progress_threads, (void)mpi_threads;
    return endpoint != NULL ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

static int finalize(void)
{
    __atomic_store_n(&quiet_windows, 1, __ATOMIC_RELAXED);
    return OMPI_SUCCESS;
}

static __attribute__((constructor)) void define_component(void)
{
    ompi_osc_base_component_t *it = &mca_osc_estafet_component;
    name_component(&it->osc_version, "ompi", "osc", 3, 0);
    it->osc_version.mca_register_component_params = register_all;
    it->osc_init = init;
    it->osc_query = query;
    it->osc_select = select_window;
    it->osc_finalize = finalize;
}
