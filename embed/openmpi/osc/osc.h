/* Estafet's one-sided calls as a component of Open MPI. Shared windows, and those on GPU memory, stay with the host.
 *
 *   component.c   selection, and making and freeing windows
 *   operations.c  put, get and the accumulates
 *   epochs.c      synchronisation
 */
#ifndef ESTAFET_OSC_H
#define ESTAFET_OSC_H

#include "../common/common.h"

#pragma GCC visibility push(hidden)

typedef struct {
    ompi_osc_base_module_t super;
    estafet_window *window;
    /* Retained: the window's messages are in its context. */
    ompi_communicator_t *comm;
    /* It is counted in `quiet_windows`. */
    bool is_counted;
} module_t;

ALWAYS_INLINE estafet_window *window_of(const ompi_win_t *win)
{
    return ((module_t *)win->w_osc_module)->window;
}

COLD int window_error(const ompi_win_t *win, estafet_code code);

ALWAYS_INLINE int result_on(const ompi_win_t *win, estafet_code code)
{
    return LIKELY(code == ESTAFET_OK) ? OMPI_SUCCESS : window_error(win, code);
}

void provide_operations(ompi_osc_base_module_t *module);
void provide_epochs(ompi_osc_base_module_t *module);

#pragma GCC visibility pop

#endif
