/* Tells `estafet stuck` what the program has called its communicators. MPI_Comm_set_name does not reach a PML, so each
 * name is read when a report is made, on the engine's own thread. */
#include "pml.h"

/* It keeps a communicator from being freed while its name is read. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mca_pml_comm_t *newest;

void list_communicator(ompi_communicator_t *comm)
{
    struct mca_pml_comm_t *own = comm->c_pml_comm;
    pthread_mutex_lock(&lock);
    own->comm = comm;
    own->older = newest;
    if (newest != NULL) newest->newer = own;
    newest = own;
    pthread_mutex_unlock(&lock);
}

void unlist_communicator(ompi_communicator_t *comm)
{
    struct mca_pml_comm_t *own = comm->c_pml_comm;
    pthread_mutex_lock(&lock);
    if (own->older != NULL) own->older->newer = own->newer;
    *(own->newer != NULL ? &own->newer->older : &newest) = own->older;
    pthread_mutex_unlock(&lock);
}

/* Open MPI makes up names of these two forms itself. */
static bool is_given_by_program(const char *name)
{
    return name != NULL && strncmp(name, "MPI_COMM_", 9) != 0 && strncmp(name, "MPI COMM", 8) != 0;
}

void name_context(void *unused, uint32_t context, char *name, size_t room)
{
    enum { LONGEST_NAME = 63 };
    (void)unused;
    pthread_mutex_lock(&lock);
    const struct mca_pml_comm_t *own = newest;
    while (own != NULL && own->context != context) own = own->older;
    if (own != NULL && is_given_by_program(own->comm->c_name))
        snprintf(name, room, "%.*s", LONGEST_NAME, own->comm->c_name);
    pthread_mutex_unlock(&lock);
}
