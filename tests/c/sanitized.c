/* Field case 26: threads and a moved mapping, for a build with a sanitizer. */
#include "traffic.h"

#include <pthread.h>
#include <sys/mman.h>

static estafet_endpoint *endpoint;

static void *talk(void *tag)
{
    for (int round = 0; round < 5; round++) swap_each_size(endpoint, (int)(intptr_t)tag);
    return NULL;
}

int main(void)
{
    pthread_t threads[2];
    endpoint = join();
    for (intptr_t n = 0; n < 2; n++) pthread_create(threads + n, NULL, talk, (void *)n);
    for (int n = 0; n < 2; n++) pthread_join(threads[n], NULL);

    char *old = mmap(NULL, 4 * LONGEST, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *new = old + 2 * LONGEST;
    swap(endpoint, 2, old, LONGEST);
    CHECK(mremap(old, 2 * LONGEST, 2 * LONGEST, MREMAP_MAYMOVE | MREMAP_FIXED, new) == new);
    swap(endpoint, 2, new, LONGEST - 1);
    OK(estafet_close(endpoint));
    return 0;
}
