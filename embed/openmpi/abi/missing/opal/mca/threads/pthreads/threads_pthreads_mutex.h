/* Debian's package of Open MPI 5 leaves out the three headers in this directory. They only name pthreads' types and
 * calls, which the host's inline functions use. */
#include <pthread.h>

#define opal_thread_internal_mutex_t pthread_mutex_t
#define opal_thread_internal_mutex_init(mutex, is_recursive) pthread_mutex_init(mutex, NULL)
#define opal_thread_internal_mutex_lock pthread_mutex_lock
#define opal_thread_internal_mutex_trylock pthread_mutex_trylock
#define opal_thread_internal_mutex_unlock pthread_mutex_unlock
#define opal_thread_internal_mutex_destroy pthread_mutex_destroy

#define opal_thread_internal_cond_t pthread_cond_t
#define opal_thread_internal_cond_init(condition) pthread_cond_init(condition, NULL)
#define opal_thread_internal_cond_signal pthread_cond_signal
#define opal_thread_internal_cond_destroy pthread_cond_destroy
