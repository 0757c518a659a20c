/* The libfabric provider, call by call. Each case has three endpoints in this process. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(3)))
#define OK(call) CHECK((call) == 0)
#define VERSION FI_VERSION(1, 17)

enum { A, B, C, ENDS, NAME = 64, LONG = 4 << 20 };
typedef struct fi_cq_tagged_entry entry_t;

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_ep *ep[ENDS];
static struct fid_cq *cq[ENDS];
static struct fid_cntr *sends_of_a;
static char names[ENDS][NAME], out[LONG], in[LONG];
static struct fi_context context[8];

static struct fi_info *hints(void)
{
    struct fi_info *wanted = fi_allocinfo();
    wanted->fabric_attr->prov_name = strdup("estafet");
    return wanted;
}

/* The sends of C are reported only if they ask. */
static void open_all(void)
{
    OK(fi_getinfo(VERSION, NULL, NULL, 0, hints(), &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &sends_of_a, NULL));
    for (int at = 0; at < ENDS; at++) {
        size_t len = 0;
        OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD}, cq + at,
                      NULL));
        OK(fi_endpoint(domain, info, ep + at, NULL));
        CHECK(fi_enable(ep[at]) == -FI_ENOAV && fi_inject(ep[at], out, 1, 0) == -FI_EOPBADSTATE);
        OK(fi_ep_bind(ep[at], &av->fid, 0));
        OK(fi_ep_bind(ep[at], &cq[at]->fid, FI_TRANSMIT | (at == C ? FI_SELECTIVE_COMPLETION : 0)));
        CHECK(fi_enable(ep[at]) == -FI_ENOCQ);
        OK(fi_ep_bind(ep[at], &cq[at]->fid, FI_RECV));
        if (at == A) OK(fi_ep_bind(ep[at], &sends_of_a->fid, FI_SEND));
        OK(fi_enable(ep[at]));
        CHECK(fi_getname(&ep[at]->fid, NULL, &len) == -FI_ETOOSMALL && len == NAME);
        OK(fi_getname(&ep[at]->fid, names[at], &len));
    }
    CHECK(fi_av_insert(av, names, ENDS, NULL, 0, NULL) == ENDS);
    for (int at = 0; at < LONG; at++) out[at] = (char)(at * 31 + at / 4096);
}

static void close_all(void)
{
    CHECK(fi_close(&cq[A]->fid) == -FI_EBUSY && fi_close(&av->fid) == -FI_EBUSY && fi_close(&domain->fid) == -FI_EBUSY);
    for (int at = 0; at < ENDS; at++) CHECK(fi_close(&ep[at]->fid) == 0 && fi_close(&cq[at]->fid) == 0);
    OK(fi_close(&sends_of_a->fid) | fi_close(&av->fid) | fi_close(&domain->fid) | fi_close(&fabric->fid));
}

static void drive(void)
{
    for (int at = 0; at < ENDS; at++) fi_cq_read(cq[at], NULL, 0);
}

static ssize_t await(int at, entry_t *entry)
{
    ssize_t count;
    while ((count = fi_cq_read(cq[at], entry, 1)) == -FI_EAGAIN) drive();
    return count;
}

static entry_t success(int at, void *of)
{
    entry_t entry;
    CHECK(await(at, &entry) == 1 && entry.op_context == of);
    return entry;
}

static struct fi_cq_err_entry failure(int at, void *of, int code)
{
    struct fi_cq_err_entry entry = {0};
    CHECK(await(at, &(entry_t){0}) == -FI_EAVAIL && fi_cq_readerr(cq[at], &entry, 0) == 1);
    CHECK(entry.op_context == of && entry.err == code);
    return entry;
}

static ssize_t tagged(int at, uint64_t tag, void *into, size_t len, void *of, uint64_t flags)
{
    const struct fi_msg_tagged message = {&(struct iovec){into, len}, NULL, 1, FI_ADDR_UNSPEC, tag, 0, of, 0};
    return fi_trecvmsg(ep[at], &message, flags);
}

static entry_t peek(int at, uint64_t tag, void *of, uint64_t flags)
{
    for (entry_t entry;; drive()) {
        OK(tagged(at, tag, NULL, 0, of, FI_PEEK | flags));
        if (await(at, &entry) == 1) return entry;
        failure(at, of, FI_ENOMSG);
    }
}

static void refusals(void)
{
    struct fi_info *wanted, *found;
#define REFUSES(change)                                                                                                \
    wanted = hints(), (change), CHECK(fi_getinfo(VERSION, NULL, NULL, 0, wanted, &found) == -FI_ENODATA)
    REFUSES(wanted->caps = FI_RMA);
    REFUSES(wanted->caps = FI_MSG | FI_HMEM);
    REFUSES(wanted->caps = FI_MSG | FI_SOURCE);
    REFUSES(wanted->ep_attr->type = FI_EP_MSG);
    REFUSES(wanted->addr_format = FI_SOCKADDR_IN);
    REFUSES(wanted->domain_attr->data_progress = FI_PROGRESS_AUTO);
    REFUSES(wanted->rx_attr->comp_order = FI_ORDER_STRICT);
    REFUSES(wanted->domain_attr->mr_key_size = 16);
    CHECK(fi_getinfo(VERSION, NULL, "7", 0, hints(), &found) == -FI_ENODATA);
    OK(fi_getinfo(VERSION, NULL, "7", FI_SOURCE, hints(), &found));
    struct fid_eq *events;
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){0}, &events, NULL));
    OK(fi_domain_bind(domain, &events->fid, 0) | fi_close(&events->fid));
    CHECK(fi_recvmsg(ep[B], &(struct fi_msg){&(struct iovec){in, 9}, NULL, 1, A, NULL, 0}, FI_MULTI_RECV) ==
          -FI_EINVAL);
    wanted = hints(), wanted->caps = FI_TAGGED;
    OK(fi_getinfo(VERSION, NULL, NULL, 0, wanted, &found));
    CHECK(found->caps == (FI_TAGGED | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM) && found->next == NULL);

    CHECK(fi_write(ep[A], out, 1, NULL, B, 0, 0, NULL) == -FI_ENOSYS &&
          fi_listen((struct fid_pep *)ep[A]) == -FI_ENOSYS);
    CHECK(fi_inject(ep[A], out, 1, ENDS) == -FI_EINVAL && fi_inject(ep[A], NULL, 1, B) == -FI_EINVAL);
    CHECK(fi_inject(ep[A], out, info->tx_attr->inject_size + 1, B) == -FI_EMSGSIZE);
    CHECK(tagged(A, 0, in, 1, context, FI_FENCE) == -FI_EBADFLAGS &&
          tagged(A, 0, in, 1, context, FI_CLAIM) == -FI_EINVAL);
    CHECK(fi_setopt(&ep[A]->fid, FI_OPT_ENDPOINT, FI_OPT_BUFFERED_MIN, &(size_t){1}, sizeof(size_t)) ==
          -FI_ENOPROTOOPT);
}

static void messages(void)
{
    const uint64_t tag = 0xfedcba9876543210;
    for (size_t len = 0; len <= LONG; len = len ? len * 16 : 4) {
        /* An untagged receive, and one for another source, are passed over. */
        OK(fi_recv(ep[B], in, 1, NULL, FI_ADDR_UNSPEC, context + 2));
        OK(fi_trecv(ep[B], in, 1, NULL, C, tag, 0, context + 3));
        const struct iovec parts[] = {{in, len / 4}, {NULL, 0}, {in + len / 4, len - len / 4}};
        OK(fi_trecvv(ep[B], parts, NULL, 3, A, tag ^ 0xff00, 0xff00, context));
        OK(fi_tsenddata(ep[A], out, len, NULL, ~0ul, B, tag, context + 1));
        const entry_t got = success(B, context);
        CHECK(got.len == len && got.tag == tag && got.data == ~0ul && memcmp(in, out, len) == 0);
        CHECK(got.flags == (FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA) &&
              success(A, context + 1).flags == (FI_SEND | FI_TAGGED));
        OK(fi_cancel(&ep[B]->fid, context + 3));
        failure(B, context + 3, FI_ECANCELED);
        OK(fi_sendv(ep[C], (struct iovec[]){{out, 1}, {out + 1, 2}}, NULL, 2, B, context + 4));
        const struct fi_cq_err_entry cut = failure(B, context + 2, FI_ETRUNC);
        CHECK(cut.len == 1 && cut.olen == 2 && cut.flags == (FI_RECV | FI_MSG));
    }
    CHECK(fi_cntr_wait(sends_of_a, 7, -1) == 0 && fi_cntr_wait(sends_of_a, 8, 1) == -FI_ETIMEDOUT);
    OK(fi_sendmsg(ep[C], &(struct fi_msg){.addr = B, .context = context + 5}, FI_COMPLETION));
    success(C, context + 5);
}

/* FI_TRANSMIT_COMPLETE waits for the peer's endpoint, here that of a stopped process, and not for a receive. */
static void acknowledgements(void)
{
    int to_child[2], to_parent[2];
    char name[NAME];
    fi_addr_t stopped;
    CHECK(info->tx_attr->op_flags == FI_INJECT_COMPLETE && pipe(to_child) == 0 && pipe(to_parent) == 0);
    const pid_t child = fork();
    if (child == 0) {
        CHECK(dup2(to_child[0], 0) == 0 && dup2(to_parent[1], 1) == 1 && close(to_child[1]) == 0);
        execl(program_invocation_name, "client", "bystander", NULL);
    }
    CHECK(read(to_parent[0], name, NAME) == NAME && fi_av_insert(av, name, 1, &stopped, 0, NULL) == 1);
    const struct fi_msg message = {&(struct iovec){out, 9}, NULL, 1, stopped, context, 0};
    OK(fi_sendmsg(ep[A], &message, FI_TRANSMIT_COMPLETE));
    success(A, context);
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, NULL, WUNTRACED) == child);
    OK(fi_sendmsg(ep[A], &message, FI_TRANSMIT_COMPLETE));
    CHECK(fi_cq_sread(cq[A], &(entry_t){0}, 1, NULL, 200) == -FI_EAGAIN && kill(child, SIGCONT) == 0);
    success(A, context);
    CHECK(close(to_child[1]) == 0 && waitpid(child, NULL, 0) == child);
}

/* Prints its address, and waits for the end of its input. */
static void bystander(void)
{
    CHECK(write(1, names[A], NAME) == NAME && read(0, in, 1) == 0);
}

/* The first are sent before there is a link. */
static void buffers_for_many(void)
{
    OK(fi_setopt(&ep[B]->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){100}, sizeof(size_t)));
    for (int at = 0; at < 3; at++) {
        const struct fi_msg message = {&(struct iovec){in + 1000 * at, 300}, NULL, 1, FI_ADDR_UNSPEC, context + at, 0};
        OK(fi_recvmsg(ep[B], &message, FI_MULTI_RECV));
    }
    OK(fi_recv(ep[B], in + 5000, 100, NULL, FI_ADDR_UNSPEC, context + 3));
    OK(fi_cancel(&ep[B]->fid, context + 1));
    CHECK(failure(B, context + 1, FI_ECANCELED).flags & FI_MULTI_RECV);
    for (char n = 0, bytes[90]; n < 7; n++) OK(fi_inject(ep[A], memset(bytes, n, sizeof bytes), sizeof bytes, B));
    for (int n = 0; n < 6; n++) {
        const entry_t got = success(B, context + n / 3 * 2);
        CHECK(got.len == 90 && got.buf == in + n / 3 * 2000 + n % 3 * 96 && ((char *)got.buf)[89] == n);
        CHECK(!(got.flags & FI_MULTI_RECV) == (n % 3 < 2));
    }
    CHECK(success(B, context + 3).len == 90 && in[5000] == 6 && fi_cq_read(cq[A], &(entry_t){0}, 1) == -FI_EAGAIN);
}

/* Field case 35. */
static void peeks(void)
{
    for (size_t len = 0; len <= LONG; len += LONG)
        for (int way = 0; way < 3; way++) {
            OK(fi_tsenddata(ep[C], out, len, NULL, C, B, 9, NULL));
            const entry_t seen = peek(B, 9, context, 0), claimed = peek(B, 9, context, way ? FI_CLAIM : FI_DISCARD);
            CHECK(seen.len == len && seen.data == C && seen.tag == 9 && claimed.len == len);
            OK(tagged(B, 9, NULL, 0, context + 1, FI_PEEK));
            failure(B, context + 1, FI_ENOMSG);
            if (way == 0) continue;
            OK(tagged(B, 9, memset(in, 0, LONG), LONG, context, way == 1 ? FI_CLAIM : FI_CLAIM | FI_DISCARD));
            CHECK(success(B, context).len == len && (way == 2 ? in[1] == 0 : memcmp(in, out, len) == 0));
        }
}

enum { RACED = 2000, RACERS = 4 };
static int claims[RACED], claimed;

/* Any thread may read the entry of any other, so each leaves its result in the context. */
typedef struct {
    struct fi_context context;
    int result, number;
} claim_t;

static int outcome(claim_t *own)
{
    for (entry_t entry; !__atomic_load_n(&own->result, __ATOMIC_ACQUIRE); sched_yield()) {
        struct fi_cq_err_entry error = {0};
        if (fi_cq_read(cq[B], &entry, 1) == 1)
            __atomic_store_n(&((claim_t *)entry.op_context)->result, 1, __ATOMIC_RELEASE);
        if (fi_cq_readerr(cq[B], &error, 0) == 1)
            __atomic_store_n(&((claim_t *)error.op_context)->result, -1, __ATOMIC_RELEASE);
    }
    return __atomic_exchange_n(&own->result, 0, __ATOMIC_RELAXED);
}

static void *race(void *unused)
{
    for (claim_t own = {0}; __atomic_load_n(&claimed, __ATOMIC_RELAXED) < RACED; fi_cq_read(cq[A], NULL, 0)) {
        OK(tagged(B, 1, NULL, 0, &own, FI_PEEK | FI_CLAIM));
        if (outcome(&own) < 0) continue;
        OK(tagged(B, 1, &own.number, sizeof own.number, &own, FI_CLAIM));
        CHECK(outcome(&own) > 0 && __atomic_fetch_add(claims + own.number, 1, __ATOMIC_RELAXED) == 0);
        __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED);
    }
    return unused;
}

/* Field case 35. */
static void racing_claims(void)
{
    pthread_t racers[RACERS];
    for (int at = 0; at < RACERS; at++) pthread_create(racers + at, NULL, race, NULL);
    for (int number = 0; number < RACED; number++) OK(fi_tinject(ep[A], &number, sizeof number, B, 1));
    for (int at = 0; at < RACERS; at++) pthread_join(racers[at], NULL);
}

static void *act_late(void *is_send)
{
    usleep(600000);
    OK(is_send ? fi_inject(ep[A], out, 1, B) : fi_cq_signal(cq[B]));
    return fi_cq_read(cq[A], NULL, 0), NULL;
}

static void sleeping(void)
{
    entry_t entry;
    pthread_t thread;
    struct pollfd watched = {.events = POLLIN};
    OK(fi_control(&cq[B]->fid, FI_GETWAIT, &watched.fd));
    CHECK(fi_cq_sread(cq[B], &entry, 1, NULL, 10) == -FI_EAGAIN);
    const clock_t before = clock();
    for (intptr_t way = 0; way < 3; way++) {
        if (way > 0) OK(fi_recv(ep[B], in, 1, NULL, A, context));
        pthread_create(&thread, NULL, act_late, (void *)way);
        if (way < 2) CHECK(fi_cq_sread(cq[B], &entry, 1, NULL, -1) == (way ? 1 : -FI_EAGAIN));
        while (way == 2 && fi_cq_read(cq[B], &entry, 1) != 1)
            if (fi_trywait(fabric, &(struct fid *){&cq[B]->fid}, 1) == 0) poll(&watched, 1, -1);
        pthread_join(thread, NULL);
    }
    CHECK(clock() - before < CLOCKS_PER_SEC / 3 || getenv("TEST_UNDER_VALGRIND"));
}

static void *await_count(void *threshold)
{
    return OK(fi_cntr_wait(sends_of_a, (uintptr_t)threshold, -1)), NULL;
}

static void *await_signal(void *unused)
{
    return CHECK(fi_cq_sread(cq[B], &(entry_t){0}, 1, NULL, -1) == -FI_EAGAIN), unused;
}

static void ignore(int signal)
{
    (void)signal;
}

static void many_sleepers(void)
{
    pthread_t counters[RACERS], readers[RACERS];
    signal(SIGUSR1, ignore);
    for (intptr_t at = 0; at < RACERS; at++) {
        pthread_create(counters + at, NULL, await_count, (void *)(at + 1));
        pthread_create(readers + at, NULL, await_signal, NULL);
    }
    usleep(500000);
    for (int at = 0; at < RACERS; at++) pthread_kill(counters[at], SIGUSR1);
    for (int at = 0; at < RACERS; at++) usleep(20000), OK(fi_cntr_add(sends_of_a, 1)), pthread_join(counters[at], NULL);
    OK(fi_cq_signal(cq[B]));
    for (int at = 0; at < RACERS; at++) pthread_join(readers[at], NULL);
}

static void addresses(void)
{
    char bytes[2][NAME] = {{0}}, text[200];
    fi_addr_t indexes[2] = {B};
    int errors[2];
    size_t len = 4;
    CHECK(fi_av_lookup(av, C, bytes[1], &len) == 0 && len == NAME && memcmp(bytes[1], names[C], 4) == 0 &&
          !bytes[1][4]);
    CHECK(strncmp(fi_av_straddr(av, names[C], text, &(size_t){sizeof text}), "estafet://", 10) == 0);
    OK(fi_inject(ep[A], out, 1, B));
    OK(fi_av_remove(av, indexes, 1, 0));
    CHECK(fi_inject(ep[A], out, 1, B) == -FI_EINVAL);

    /* One that has the place of B and not its secret is a stranger. */
    memcpy(bytes[1], names[B], NAME), bytes[1][5] ^= 1;
    CHECK(fi_av_insert(av, bytes, 2, indexes, FI_SYNC_ERR, errors) == 1 && errors[0] == FI_EINVAL && errors[1] == 0);
    CHECK(indexes[0] == FI_ADDR_NOTAVAIL && indexes[1] == B);
    OK(fi_send(ep[A], out, 1, NULL, B, context));
    const struct fi_cq_err_entry error = failure(A, context, FI_EHOSTUNREACH);
    CHECK(strstr(fi_cq_strerror(cq[A], error.prov_errno, error.err_data, text, sizeof text), "cannot be reached"));
}

/* Closing waits for none of them, and reports none. */
static void leftovers(void)
{
    OK(fi_tsend(ep[A], out, LONG, NULL, B, 1, context));
    OK(fi_trecv(ep[A], in, 1, NULL, B, 1, 0, context + 1));
    OK(fi_sendmsg(ep[A], &(struct fi_msg){&(struct iovec){out, 1}, NULL, 1, B, NULL, 0},
                  FI_INJECT | FI_MATCH_COMPLETE));
    peek(B, 1, context + 2, 0);
}

int main(int argc, char **argv)
{
#define RUN(name)                                                                                                      \
    if (strcmp(argv[argc - 1], #name) == 0) return open_all(), name(), close_all(), 0
    RUN(refusals);
    RUN(messages);
    RUN(acknowledgements);
    RUN(bystander);
    RUN(buffers_for_many);
    RUN(peeks);
    RUN(racing_claims);
    RUN(sleeping);
    RUN(many_sleepers);
    RUN(addresses);
    RUN(leftovers);
    return 2;
}
