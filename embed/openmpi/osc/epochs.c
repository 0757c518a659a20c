/* Synchronisation. Of MPI's assertions, only those that spare a message are used. */
#include "osc.h"

static uint32_t flags_of(int assertions)
{
    return assertions & MPI_MODE_NOCHECK ? ESTAFET_UNCHECKED : 0;
}

static int fence(int assertions, ompi_win_t *win)
{
    drive_host_if_due();
    return result_on(win, estafet_fence(window_of(win), assertions & MPI_MODE_NOSUCCEED ? ESTAFET_FENCE_LAST : 0));
}

static int open_epoch(estafet_code (*open)(const estafet_window *, const uint32_t *, size_t, uint32_t),
                      ompi_group_t *group, int assertions, ompi_win_t *win)
{
    const int count = group->grp_proc_count;
    int *in_group = calloc(2 * (size_t)count + 1, sizeof *in_group), *in_window = in_group + count;
    if (in_group == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    for (int rank = 0; rank < count; rank++) in_group[rank] = rank;
    int error = count ? ompi_group_translate_ranks(group, count, in_group, win->w_group, in_window) : OMPI_SUCCESS;
    for (int rank = 0; rank < count && error == OMPI_SUCCESS; rank++)
        if (in_window[rank] == MPI_UNDEFINED) error = MPI_ERR_GROUP;
    if (error == OMPI_SUCCESS)
        error = result_on(win, open(window_of(win), (uint32_t *)in_window, count, flags_of(assertions)));
    free(in_group);
    return error;
}

static int post(ompi_group_t *group, int assertions, ompi_win_t *win)
{
    return open_epoch(estafet_post, group, assertions, win);
}

static int start(ompi_group_t *group, int assertions, ompi_win_t *win)
{
    return open_epoch(estafet_start, group, assertions, win);
}

static int complete(ompi_win_t *win)
{
    return result_on(win, estafet_complete(window_of(win)));
}

static int wait_for_origins(ompi_win_t *win)
{
    return result_on(win, estafet_end_exposure(window_of(win), NULL));
}

static int test_origins(ompi_win_t *win, int *flag)
{
    bool is_over = false;
    const int error = result_on(win, estafet_end_exposure(window_of(win), &is_over));
    *flag = is_over;
    return error;
}

static int lock(int kind, int rank, int assertions, ompi_win_t *win)
{
    const uint32_t flags = flags_of(assertions) | (kind == MPI_LOCK_EXCLUSIVE ? ESTAFET_LOCK_EXCLUSIVE : 0);
    return rank == MPI_PROC_NULL ? OMPI_SUCCESS : result_on(win, estafet_lock(window_of(win), rank, flags));
}

static int unlock(int rank, ompi_win_t *win)
{
    return rank == MPI_PROC_NULL ? OMPI_SUCCESS : result_on(win, estafet_unlock(window_of(win), rank));
}

static int lock_all(int assertions, ompi_win_t *win)
{
    return result_on(win, estafet_lock(window_of(win), ESTAFET_ALL_TARGETS, flags_of(assertions)));
}

static int unlock_all(ompi_win_t *win)
{
    return result_on(win, estafet_unlock(window_of(win), ESTAFET_ALL_TARGETS));
}

static int sync_memory(ompi_win_t *win)
{
    return result_on(win, estafet_sync(window_of(win)));
}

static int flush(int rank, ompi_win_t *win)
{
    return rank == MPI_PROC_NULL ? OMPI_SUCCESS : result_on(win, estafet_flush_window(window_of(win), rank, 0));
}

static int flush_all(ompi_win_t *win)
{
    return result_on(win, estafet_flush_window(window_of(win), ESTAFET_ALL_TARGETS, 0));
}

static int flush_local(int rank, ompi_win_t *win)
{
    return rank == MPI_PROC_NULL ? OMPI_SUCCESS
                                 : result_on(win, estafet_flush_window(window_of(win), rank, ESTAFET_FLUSH_LOCAL));
}

static int flush_local_all(ompi_win_t *win)
{
    return result_on(win, estafet_flush_window(window_of(win), ESTAFET_ALL_TARGETS, ESTAFET_FLUSH_LOCAL));
}

void provide_epochs(ompi_osc_base_module_t *module)
{
    module->osc_fence = fence;
    module->osc_post = post;
    module->osc_start = start;
    module->osc_complete = complete;
    module->osc_wait = wait_for_origins;
    module->osc_test = test_origins;
    module->osc_lock = lock;
    module->osc_unlock = unlock;
    module->osc_lock_all = lock_all;
    module->osc_unlock_all = unlock_all;
    module->osc_sync = sync_memory;
    module->osc_flush = flush;
    module->osc_flush_all = flush_all;
    module->osc_flush_local = flush_local;
    module->osc_flush_local_all = flush_local_all;
}
