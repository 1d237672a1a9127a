/*
 * Flat calls over libibverbs and librdmacm, whose data path is inline functions and unions.
 * The libraries are loaded at first use, so that a host without them runs everything else.
 *
 * A call that returns an int gives 0, or a count, or else -errno. One that returns a pointer
 * gives NULL and sets errno. sys.rs mirrors this file.
 */

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <string.h>

#define CALLS(X)                                                                                \
    X(ibv_ack_cq_events) X(ibv_alloc_pd) X(ibv_create_comp_channel) X(ibv_create_cq)            \
    X(ibv_create_srq) X(ibv_dealloc_pd) X(ibv_dereg_mr) X(ibv_destroy_comp_channel)             \
    X(ibv_destroy_cq) X(ibv_destroy_srq) X(ibv_free_device_list) X(ibv_get_cq_event)            \
    X(ibv_get_device_list) X(ibv_modify_qp) X(ibv_query_device) X(ibv_reg_mr_iova2)             \
    X(ibv_wc_status_str) X(rdma_accept) X(rdma_ack_cm_event) X(rdma_bind_addr) X(rdma_connect)  \
    X(rdma_create_event_channel) X(rdma_create_id) X(rdma_create_qp)                            \
    X(rdma_destroy_event_channel) X(rdma_destroy_id) X(rdma_destroy_qp) X(rdma_disconnect)      \
    X(rdma_get_cm_event) X(rdma_listen) X(rdma_reject) X(rdma_resolve_addr)                     \
    X(rdma_resolve_route) X(rdma_set_option)

#define DECLARE(name) __typeof__(name) *name;
static struct { CALLS(DECLARE) } lib;

/* Returns why the libraries cannot be used, or NULL. librdmacm brings libibverbs with it. */
const char *shim_rdma_load(void)
{
    void *library = dlopen("librdmacm.so.1", RTLD_NOW);
    if (!library)
        return dlerror();
#define FIND(name) if (!(lib.name = dlsym(library, #name))) return "it has no " #name;
    CALLS(FIND)
    return NULL;
}

static int from_errno(int result)
{
    return result ? -errno : 0;
}

int shim_rdma_device_count(void)
{
    int count = 0;
    struct ibv_device **list = lib.ibv_get_device_list(&count);
    if (list)
        lib.ibv_free_device_list(list);
    return count;
}

/* The connection manager. */

struct rdma_event_channel *shim_rdma_events_new(int *fd)
{
    struct rdma_event_channel *events = lib.rdma_create_event_channel();
    if (events)
        fcntl(*fd = events->fd, F_SETFL, O_NONBLOCK);
    return events;
}

void shim_rdma_events_free(struct rdma_event_channel *events)
{
    lib.rdma_destroy_event_channel(events);
}

struct event {
    struct rdma_cm_id *id, *listener;
    uint32_t kind;
    int32_t status;
    uint8_t reads;
    uint8_t private_bytes;
    uint8_t private[UINT8_MAX];
};

int shim_rdma_events_next(struct rdma_event_channel *events, struct event *to)
{
    struct rdma_cm_event *event;
    if (lib.rdma_get_cm_event(events, &event))
        return -errno;
    const struct rdma_conn_param *peer = &event->param.conn;
    *to = (struct event){
        event->id, event->listen_id, event->event, event->status, peer->initiator_depth, 0, {}
    };
    if (peer->private_data)
        memcpy(to->private, peer->private_data, to->private_bytes = peer->private_data_len);
    lib.rdma_ack_cm_event(event);
    return 0;
}

struct rdma_cm_id *shim_rdma_id_new(struct rdma_event_channel *events)
{
    struct rdma_cm_id *id;
    return lib.rdma_create_id(events, &id, NULL, RDMA_PS_TCP) ? NULL : id;
}

void shim_rdma_id_free(struct rdma_cm_id *id)
{
    lib.rdma_destroy_id(id);
}

struct address {
    uint8_t is_v6;
    uint8_t ip[16];
    uint16_t port;
    uint32_t scope;
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static union socket_address to_socket(const struct address *from)
{
    union socket_address to = { .v6 = { .sin6_port = htobe16(from->port) } };
    to.any.sa_family = from->is_v6 ? AF_INET6 : AF_INET;
    if (from->is_v6) {
        memcpy(&to.v6.sin6_addr, from->ip, 16);
        to.v6.sin6_scope_id = from->scope;
    } else {
        memcpy(&to.v4.sin_addr, from->ip, 4);
    }
    return to;
}

void shim_rdma_address(struct rdma_cm_id *id, int of_peer, struct address *to)
{
    union socket_address from;
    memcpy(&from, of_peer ? &id->route.addr.dst_storage : &id->route.addr.src_storage, sizeof from);
    *to = (struct address){ from.any.sa_family == AF_INET6, {}, be16toh(from.v4.sin_port), 0 };
    if (to->is_v6) {
        memcpy(to->ip, &from.v6.sin6_addr, 16);
        to->scope = from.v6.sin6_scope_id;
    } else {
        memcpy(to->ip, &from.v4.sin_addr, 4);
    }
}

int shim_rdma_listen(struct rdma_cm_id *id, const struct address *address, int backlog)
{
    union socket_address at = to_socket(address);
    int only = 1; /* Or a listener on :: would take IPv4 too. */
    if (address->is_v6 &&
        lib.rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only, sizeof only))
        return -errno;
    return from_errno(lib.rdma_bind_addr(id, &at.any) || lib.rdma_listen(id, backlog));
}

int shim_rdma_resolve_address(struct rdma_cm_id *id, const struct address *source,
                              const struct address *address, int timeout_ms)
{
    union socket_address to = to_socket(address), from = source ? to_socket(source) : to;
    return from_errno(lib.rdma_resolve_addr(id, source ? &from.any : NULL, &to.any, timeout_ms));
}

int shim_rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    return from_errno(lib.rdma_resolve_route(id, timeout_ms));
}

/* Connects or accepts. `reads_in` and `reads_out` are the RDMA reads that may be under way. */
int shim_rdma_join(struct rdma_cm_id *id, int accept, const void *private, uint8_t private_bytes,
                   uint8_t reads_in, uint8_t reads_out)
{
    struct rdma_conn_param ours = {
        .private_data = private,
        .private_data_len = private_bytes,
        .responder_resources = reads_in,
        .initiator_depth = reads_out,
        .flow_control = 1,
        .retry_count = 7,
        .rnr_retry_count = 7, /* For ever: a shared receive queue may be empty for a moment. */
    };
    return from_errno((accept ? lib.rdma_accept : lib.rdma_connect)(id, &ours));
}

int shim_rdma_reject(struct rdma_cm_id *id, const void *private, uint8_t private_bytes)
{
    return from_errno(lib.rdma_reject(id, private, private_bytes));
}

void shim_rdma_disconnect(struct rdma_cm_id *id)
{
    struct ibv_qp_attr failed = { .qp_state = IBV_QPS_ERR };
    lib.ibv_modify_qp(id->qp, &failed, IBV_QP_STATE);
    lib.rdma_disconnect(id);
}

/* Devices and memory. */

struct ibv_context *shim_rdma_device(struct rdma_cm_id *id)
{
    return id->verbs;
}

struct limits {
    uint32_t completions, work_requests, shared_receives;
    uint8_t reads_in, reads_out, invalidates, is_iwarp;
};

static uint8_t byte(int number)
{
    return number < UINT8_MAX ? number : UINT8_MAX;
}

int shim_rdma_limits(struct ibv_context *device, struct limits *to)
{
    struct ibv_device_attr has;
    int error = lib.ibv_query_device(device, &has);
    if (error)
        return -error;
    *to = (struct limits){
        .completions = has.max_cqe,
        .work_requests = has.max_qp_wr,
        .shared_receives = has.max_srq ? has.max_srq_wr : 0,
        .reads_in = byte(has.max_qp_rd_atom),
        .reads_out = byte(has.max_qp_init_rd_atom),
        .invalidates = !!(has.device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS),
        .is_iwarp = device->device->transport_type == IBV_TRANSPORT_IWARP,
    };
    return 0;
}

struct ibv_pd *shim_rdma_domain_new(struct ibv_context *device)
{
    return lib.ibv_alloc_pd(device);
}

void shim_rdma_domain_free(struct ibv_pd *domain)
{
    lib.ibv_dealloc_pd(domain);
}

struct ibv_mr *shim_rdma_region_new(struct ibv_pd *domain, void *base, size_t bytes, int for_peer,
                                    uint32_t *local_key, uint32_t *remote_key)
{
    unsigned access = IBV_ACCESS_LOCAL_WRITE;
    if (for_peer)
        access |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *region = lib.ibv_reg_mr_iova2(domain, base, bytes, (uintptr_t)base, access);
    if (region) {
        *local_key = region->lkey;
        *remote_key = region->rkey;
    }
    return region;
}

void shim_rdma_region_free(struct ibv_mr *region)
{
    lib.ibv_dereg_mr(region);
}

/* Completion queues, each with a channel of its own. */

struct ibv_cq *shim_rdma_cq_new(struct ibv_context *device, int entries, unsigned vector, int *fd)
{
    struct ibv_comp_channel *channel = lib.ibv_create_comp_channel(device);
    if (!channel)
        return NULL;
    fcntl(*fd = channel->fd, F_SETFL, O_NONBLOCK);
    vector = device->num_comp_vectors > 0 ? vector % device->num_comp_vectors : 0;
    struct ibv_cq *cq = lib.ibv_create_cq(device, entries, NULL, channel, vector);
    if (!cq) {
        int error = errno;
        lib.ibv_destroy_comp_channel(channel);
        errno = error;
    }
    return cq;
}

void shim_rdma_cq_free(struct ibv_cq *cq)
{
    struct ibv_comp_channel *channel = cq->channel;
    lib.ibv_destroy_cq(cq);
    lib.ibv_destroy_comp_channel(channel);
}

int shim_rdma_cq_arm(struct ibv_cq *cq)
{
    struct ibv_cq *signalled;
    void *context;
    while (!lib.ibv_get_cq_event(cq->channel, &signalled, &context))
        lib.ibv_ack_cq_events(signalled, 1);
    return -ibv_req_notify_cq(cq, 0);
}

struct completion {
    uint64_t tag;
    uint32_t status, len_bytes, pair;
};

enum { BATCH = 32 };

int shim_rdma_cq_poll(struct ibv_cq *cq, struct completion to[BATCH])
{
    struct ibv_wc from[BATCH];
    int count = ibv_poll_cq(cq, BATCH, from);
    for (int i = 0; i < count; i++)
        to[i] = (struct completion){
            from[i].wr_id, from[i].status, from[i].byte_len, from[i].qp_num
        };
    return count < 0 ? -EIO : count;
}

const char *shim_rdma_status_text(uint32_t status)
{
    return lib.ibv_wc_status_str(status);
}

/* Queues of work. */

struct ibv_srq *shim_rdma_srq_new(struct ibv_pd *domain, uint32_t entries)
{
    struct ibv_srq_init_attr shape = { .attr = { .max_wr = entries, .max_sge = 1 } };
    return lib.ibv_create_srq(domain, &shape);
}

void shim_rdma_srq_free(struct ibv_srq *srq)
{
    lib.ibv_destroy_srq(srq);
}

enum { INLINE_BYTES = 16 };

int shim_rdma_qp_new(struct rdma_cm_id *id, struct ibv_pd *domain, struct ibv_cq *cq,
                     struct ibv_srq *srq, uint32_t sends, uint32_t receives, uint32_t *number)
{
    struct ibv_qp_init_attr shape = {
        .send_cq = cq,
        .recv_cq = cq,
        .srq = srq,
        .cap = { sends, receives, 1, !srq, INLINE_BYTES },
        .qp_type = IBV_QPT_RC,
    };
    if (lib.rdma_create_qp(id, domain, &shape))
        return -errno;
    *number = id->qp->qp_num;
    return 0;
}

void shim_rdma_qp_free(struct rdma_cm_id *id)
{
    lib.rdma_destroy_qp(id);
}

/* Posts to `srq`, or if there is none to the queue pair of `id`. */
int shim_rdma_receive(struct ibv_srq *srq, struct rdma_cm_id *id, uint64_t tag, struct ibv_sge to)
{
    struct ibv_recv_wr *bad, work = { .wr_id = tag, .sg_list = &to, .num_sge = 1 };
    return -(srq ? ibv_post_srq_recv(srq, &work, &bad) : ibv_post_recv(id->qp, &work, &bad));
}

struct work {
    uint64_t tag;
    struct ibv_sge local;
    uint64_t remote_address;
    uint32_t remote_key;
    uint8_t opcode, flags;
    uint8_t small[INLINE_BYTES];
};

/* Posts up to BATCH with one doorbell. `posted` is how many were taken, also after an error. */
int shim_rdma_post(struct rdma_cm_id *id, struct work *from, size_t count, size_t *posted)
{
    struct ibv_send_wr list[BATCH], *bad = list;
    for (size_t i = 0; i < count; i++) {
        if (from[i].flags & IBV_SEND_INLINE)
            from[i].local.addr = (uintptr_t)from[i].small;
        list[i] = (struct ibv_send_wr){
            .wr_id = from[i].tag,
            .next = i + 1 < count ? &list[i + 1] : NULL,
            .sg_list = &from[i].local,
            .num_sge = 1,
            .opcode = from[i].opcode,
            .send_flags = from[i].flags,
            .invalidate_rkey = from[i].remote_key,
            .wr.rdma = { from[i].remote_address, from[i].remote_key },
        };
    }
    int error = ibv_post_send(id->qp, list, &bad);
    *posted = !error ? count : bad ? (size_t)(bad - list) : 0;
    return -error;
}

_Static_assert(IBV_WR_RDMA_WRITE == 0 && IBV_WR_SEND == 2 && IBV_WR_RDMA_READ == 4 &&
               IBV_WR_SEND_WITH_INV == 9 && IBV_SEND_SIGNALED == 2 && IBV_SEND_INLINE == 8 &&
               IBV_WC_WR_FLUSH_ERR == 5, "pair.rs and completions.rs have these numbers");
_Static_assert(RDMA_CM_EVENT_ROUTE_RESOLVED == 2 && RDMA_CM_EVENT_CONNECT_REQUEST == 4 &&
               RDMA_CM_EVENT_REJECTED == 8 && RDMA_CM_EVENT_ADDR_CHANGE == 14,
               "manager.rs has these numbers");
