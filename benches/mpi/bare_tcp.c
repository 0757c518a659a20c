/* What loopback allows with no MPI at all: one busy-polled socket that carries nothing but the payloads. */
#include "harness.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

enum { WINDOW = 64, LONG_WINDOW = 8 };

static int connection(void)
{
    static int made = -1;
    if (made >= 0) return made;
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *address = (struct sockaddr *)&place;
    const int own = socket(AF_INET, SOCK_STREAM, 0);
    if (rank == 0)
        require(!bind(own, address, sizeof place) && !listen(own, 1) &&
                    !getsockname(own, address, &(socklen_t){sizeof place}),
                "cannot listen");
    MPI_Bcast(&place, sizeof place, MPI_BYTE, 0, pair);
    made = rank == 0 ? accept(own, NULL, NULL) : connect(own, address, sizeof place) == 0 ? own : -1;
    require(made >= 0 && !setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "cannot connect");
    return made;
}

static void move(int sender, char *bytes, long n)
{
    const int socket = connection();
    for (long at = 0, len; at<n; at += len> 0 ? len : 0) {
        len = rank == sender ? send(socket, bytes + at, n - at, MSG_DONTWAIT)
                             : recv(socket, bytes + at, n - at, MSG_DONTWAIT);
        require(len > 0 || (len < 0 && errno == EAGAIN), "the connection has ended");
    }
}

static double latency(long n, long rounds)
{
    char *out = buffer(0, n), *in = buffer(1, n);
    const double began = now();
    for (long turn = 0; turn < 2 * rounds; turn++) move(turn % 2, turn % 2 == rank ? out : in, n);
    return (now() - began) / (2 * rounds);
}

/* With the windows and buffers of `bandwidth`. */
static double bandwidth(long n, long rounds)
{
    const int window = n > 64 << 10 ? LONG_WINDOW : WINDOW;
    char *bytes = buffer(0, window * n);
    const double began = now();
    for (long round = 0; round < rounds; round++) {
        for (int at = 0; at < window; at++) move(0, bytes + at * n, n);
        move(1, bytes, 1);
    }
    return window * rounds * n / (now() - began) / 1e3;
}

const case_t bare_tcp[] = {
    {"bare-tcp-latency", "us", PAIR, latency}, {"bare-tcp-bandwidth", "GB/s", PAIR, bandwidth}, {0}};
