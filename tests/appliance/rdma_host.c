/*
 * An NVMe/RDMA host that sends what it is told to, for the target's answers to bad input.
 *
 *     rdma_host IP PORT PRIVATE [CAPSULE...]
 *
 * All are in hex but the address. The capsules go at once. It prints "refused HEX", or else
 * "granted HEX" and then "response HEX" for each, or "closed" if the target ends the connection.
 * With $DEAF it has no room for responses.
 */

#include <err.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 256, CAPSULE_BYTES = 16384, RESPONSE_BYTES = 16 };

static struct {
    uint8_t capsules[MOST][CAPSULE_BYTES], responses[MOST][RESPONSE_BYTES];
} memory;

#define MUST(call) do { if (call) err(1, #call); } while (0)

static size_t from_hex(const char *text, uint8_t *to)
{
    size_t count = 0;
    while (sscanf(text + 2 * count, "%2hhx", to + count) == 1)
        count++;
    return count;
}

static void show(const char *what, const uint8_t *bytes, size_t count)
{
    printf("%s ", what);
    for (size_t i = 0; i < count; i++)
        printf("%02x", bytes[i]);
    puts("");
}

int main(int argc, char **argv)
{
    int count = argc - 4;
    struct rdma_addrinfo *address, hints = { .ai_port_space = RDMA_PS_TCP };
    struct ibv_qp_init_attr shape = { .cap = { MOST, MOST, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
    struct rdma_cm_id *id;
    MUST(count < 0 || count > MOST);
    MUST(rdma_getaddrinfo(argv[1], argv[2], &hints, &address));
    MUST(rdma_create_ep(&id, address, NULL, &shape));
    struct ibv_mr *region = rdma_reg_msgs(id, &memory, sizeof memory);
    MUST(!region);
    for (int i = 0; i < count && !getenv("DEAF"); i++)
        MUST(rdma_post_recv(id, memory.responses[i], memory.responses[i], RESPONSE_BYTES, region));

    uint8_t private[56];
    struct rdma_conn_param ours = {
        .private_data = private,
        .private_data_len = from_hex(argv[3], private),
        .responder_resources = 1,
        .retry_count = 7,
        .rnr_retry_count = 7,
    };
    int is_refused = rdma_connect(id, &ours);
    MUST(!id->event || !id->event->param.conn.private_data);
    show(is_refused ? "refused" : "granted", id->event->param.conn.private_data, 4);
    if (is_refused)
        return 0;

    for (int i = 0; i < count; i++) {
        size_t bytes = from_hex(argv[4 + i], memory.capsules[i]);
        rdma_post_send(id, NULL, memory.capsules[i], bytes, region, 0);
    }
    while (count > 0) {
        struct pollfd event = { id->channel->fd, POLLIN, 0 };
        struct ibv_wc done;
        int is_done = ibv_poll_cq(id->recv_cq, 1, &done) == 1;
        if (is_done ? done.status != IBV_WC_SUCCESS : poll(&event, 1, 10) == 1)
            return puts("closed") < 0;
        if (is_done)
            show("response", (uint8_t *)done.wr_id, RESPONSE_BYTES);
        count -= is_done;
    }
    return rdma_disconnect(id);
}
