/* Makes Soft-RoCE behave like real adapters, as far as their providers in rdma-core differ from it, and counts calls.
 *
 * Preload it, with VERBS_SHIM=rxe0=mlx5,rxe1=irdma or the like. A device that is not named is only counted. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

typedef struct {
    const char *name;
    /* The codes of ibv_query_port(3). Zero leaves a value as it is. */
    int width, speed, max_qp;
    unsigned max_inline, registration_us;
    /* A queue pair is refused without a word in errno. */
    int keeps_errno;
    int lacks_srq;
    /* Arming a queue does nothing while its last event is unread. */
    int numbers_armings;
    /* The first entry of the partition table is a limited member, which reaches nobody, and the second a full one. */
    int is_partitioned;
    int refuses_queues, drops_datagrams, refuses_reads;
} profile_t;

static const profile_t profiles[] = {
    /* Its max_qp gives each of 8 ranks 4 queue pairs, as the real 2^17 gives each of 128 about 900. */
    {"mlx5", .width = 2, .speed = 64, .max_qp = 40, .max_inline = 828, .registration_us = 2000, .numbers_armings = 1},
    {"bnxt_re", .width = 1, .speed = 32, .max_inline = 96, .keeps_errno = 1},
    {"irdma", .width = 2, .speed = 128, .max_inline = 101, .lacks_srq = 1},
    {"partitioned", .is_partitioned = 1},
    {"broken", .width = 2, .speed = 128, .refuses_queues = 1},
    {"uncabled", .drops_datagrams = 1},
    {"unreadable", .refuses_reads = 1},
};

#define COUNTS(each)                                                                                                   \
    each(doorbells) each(send_completions) each(registrations) each(relaxed_registrations) each(ignored_armings)       \
        each(queue_pairs) each(most_queue_pairs) each(queue_pairs_made) each(traffic_class) each(bytes_read_by_rxe0)   \
            each(bytes_read_by_rxe1)
#define DECLARE(name) static atomic_long name;
COUNTS(DECLARE)

long verbs_shim_count(const char *wanted)
{
#define FIND(name)                                                                                                     \
    if (strcmp(wanted, #name) == 0) return name;
    COUNTS(FIND)
    abort();
}

/* Estafet opens the library by its name, and gets this one, through which it finds the other's functions too. */
void *dlopen(const char *file, int mode)
{
    Dl_info own;
    int is_verbs = file && strcmp(file, "libibverbs.so.1") == 0 && dladdr((void *)verbs_shim_count, &own);
    return ((__typeof__(dlopen) *)dlsym(RTLD_NEXT, "dlopen"))(is_verbs ? own.dli_fname : file, mode);
}

static void *find_real(const char *name)
{
    return dlsym(((__typeof__(dlopen) *)dlsym(RTLD_NEXT, "dlopen"))("libibverbs.so.1", RTLD_LAZY), name);
}
#define REAL(function) ((__typeof__(function) *)find_real(#function))

static struct ibv_context_ops real_ops;

static profile_t profile_of(const struct ibv_context *context)
{
    const char *choices = getenv("VERBS_SHIM");
    char choice[128];
    for (size_t at = 0; choices && at < sizeof profiles / sizeof *profiles; at++) {
        snprintf(choice, sizeof choice, "%s=%s", context->device->name, profiles[at].name);
        if (strstr(choices, choice)) return profiles[at];
    }
    return (profile_t){0};
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
    profile_t profile = profile_of(qp->context);
    if (qp->qp_type == IBV_QPT_UD) {
        if (profile.drops_datagrams) list->wr.ud.remote_qkey ^= 1;
        return real_ops.post_send(qp, list, bad);
    }
    doorbells++;
    for (struct ibv_send_wr *request = list; request; request = request->next) {
        unsigned len = 0;
        for (int at = 0; at < request->num_sge; at++) len += request->sg_list[at].length;
        if (request->send_flags & IBV_SEND_INLINE && profile.max_inline && len > profile.max_inline) return ENOMEM;
        if (request->opcode != IBV_WR_RDMA_READ) continue;
        if (profile.refuses_reads) request->wr.rdma.rkey ^= 1;
        *(strcmp(qp->context->device->name, "rxe0") == 0 ? &bytes_read_by_rxe0 : &bytes_read_by_rxe1) += len;
    }
    return real_ops.post_send(qp, list, bad);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    int count = real_ops.poll_cq(cq, most, completions);
    for (int at = 0; at < count; at++) send_completions += !(completions[at].opcode & IBV_WC_RECV);
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited)
{
    struct pollfd channel = {.fd = cq->channel->fd, .events = POLLIN};
    if (!profile_of(cq->context).numbers_armings || poll(&channel, 1, 0) != 1)
        return real_ops.req_notify_cq(cq, solicited);
    ignored_armings++;
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context) return NULL;
    real_ops = context->ops;
    context->ops.post_send = post_send;
    context->ops.poll_cq = poll_cq;
    context->ops.req_notify_cq = req_notify_cq;
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    int result = REAL(ibv_query_device)(context, attr);
    profile_t profile = profile_of(context);
    if (profile.max_qp) attr->max_qp = profile.max_qp;
    if (profile.lacks_srq) attr->max_srq = attr->max_srq_wr = 0;
    return result;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old)
{
    int result = REAL(ibv_query_port)(context, port, old);
    struct ibv_port_attr *attr = (struct ibv_port_attr *)old;
    profile_t profile = profile_of(context);
    if (profile.width) attr->active_width = profile.width, attr->active_speed = profile.speed;
    if (profile.is_partitioned) attr->pkey_tbl_len = 2;
    return result;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    if (!profile_of(context).is_partitioned) return REAL(ibv_query_pkey)(context, port, index, key);
    *key = htobe16(index == 0 ? 0x7fff : 0xffff);
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *init)
{
    if (!profile_of(domain->context).lacks_srq) return REAL(ibv_create_srq)(domain, init);
    errno = EOPNOTSUPP;
    return NULL;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *init)
{
    profile_t profile = profile_of(domain->context);
    int is_reliable = init->qp_type == IBV_QPT_RC;
    if (profile.max_inline && init->cap.max_inline_data > profile.max_inline) {
        if (!profile.keeps_errno) errno = EINVAL;
        return NULL;
    }
    if (is_reliable && (profile.refuses_queues || (profile.max_qp && queue_pairs >= profile.max_qp))) {
        errno = profile.refuses_queues ? EIO : ENOMEM;
        return NULL;
    }
    struct ibv_qp *qp = REAL(ibv_create_qp)(domain, init);
    if (qp && is_reliable) {
        long now = ++queue_pairs;
        if (now > most_queue_pairs) most_queue_pairs = now;
        queue_pairs_made++;
    }
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    int is_reliable = qp->qp_type == IBV_QPT_RC, result = REAL(ibv_destroy_qp)(qp);
    queue_pairs -= is_reliable;
    return result;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    struct ibv_qp_attr changed = *attr;
    if (mask & IBV_QP_AV) traffic_class = attr->ah_attr.grh.traffic_class;
    if (mask & IBV_QP_PKEY_INDEX && profile_of(qp->context).is_partitioned) {
        if (attr->pkey_index == 0) return EACCES;
        changed.pkey_index = 0;
    }
    return REAL(ibv_modify_qp)(qp, &changed, mask);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t len, uint64_t iova, unsigned access)
{
    unsigned delay = profile_of(domain->context).registration_us;
    if (delay) usleep(delay);
    registrations++;
    relaxed_registrations += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    return REAL(ibv_reg_mr_iova2)(domain, start, len, iova, access);
}
