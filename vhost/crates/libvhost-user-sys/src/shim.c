/*
 * A flat interface to libvhost-user, whose structures change between QEMU releases.
 * The library never reads the socket: it is handed one message that is already framed and checked.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "libvhost-user.h"

enum { ANSWER_LIBRARY, ANSWER_DONE, ANSWER_REPLY };

struct shim_message {
    uint32_t request, flags;
    const uint8_t *payload;
    uint32_t size;
    int fd;
    uint32_t answer;
    uint32_t reply_size;
    const uint8_t *reply;
    int reply_fd;
};

struct shim_queue {
    uint32_t size;
    uint16_t base;
    bool started;
    int kick_fd, call_fd, err_fd;
};

struct shim {
    VuDev dev; /* first, so that a callback's VuDev is also the shim */
    const struct shim_message *message;
    char error[256];
};

static void on_panic(VuDev *dev, const char *error)
{
    struct shim *shim = (struct shim *)dev;

    snprintf(shim->error, sizeof(shim->error), "%s", error ? error : "out of memory");
}

static bool read_msg(VuDev *dev, int sock, VhostUserMsg *vmsg)
{
    const struct shim_message *message = ((struct shim *)dev)->message;

    (void)sock;
    if (message->size > sizeof(vmsg->payload) || message->reply_size > sizeof(vmsg->payload)) {
        on_panic(dev, "message too large");
        return false;
    }
    vmsg->request = message->request;
    vmsg->flags = message->flags;
    vmsg->size = message->size;
    memcpy(&vmsg->payload, message->payload, message->size);
    vmsg->fds[0] = message->fd;
    vmsg->fd_num = message->fd >= 0;
    return true;
}

static int process_msg(VuDev *dev, VhostUserMsg *vmsg, int *do_reply)
{
    const struct shim_message *message = ((struct shim *)dev)->message;

    if (message->answer == ANSWER_REPLY) {
        vmsg->flags = 0;
        vmsg->size = message->reply_size;
        memcpy(&vmsg->payload, message->reply, message->reply_size);
        vmsg->fds[0] = message->reply_fd;
        vmsg->fd_num = message->reply_fd >= 0;
        *do_reply = 1;
    }
    return message->answer != ANSWER_LIBRARY;
}

/* Reactors watch the kicks, so the library's own watches do nothing. */
static void set_watch(VuDev *dev, int fd, int condition, vu_watch_cb cb, void *data)
{
    (void)dev, (void)fd, (void)condition, (void)cb, (void)data;
}

static void remove_watch(VuDev *dev, int fd)
{
    (void)dev, (void)fd;
}

static const VuDevIface iface = { .process_msg = process_msg };

struct shim *shim_new(int sock, uint16_t max_queues)
{
    struct shim *shim = calloc(1, sizeof(*shim));

    if (shim && !vu_init(&shim->dev, max_queues, sock, on_panic, read_msg, set_watch,
                         remove_watch, &iface)) {
        free(shim);
        return NULL;
    }
    return shim;
}

void shim_free(struct shim *shim)
{
    vu_deinit(&shim->dev);
    free(shim);
}

/* Returns NULL, or the reason for a failure. */
const char *shim_dispatch(struct shim *shim, const struct shim_message *message)
{
    bool ok;

    shim->message = message;
    ok = vu_dispatch(&shim->dev);
    shim->message = NULL;
    return ok && !shim->dev.broken ? NULL : shim->error;
}

void shim_get_queue(struct shim *shim, uint16_t index, struct shim_queue *out)
{
    const VuVirtq *vq = vu_get_queue(&shim->dev, index);

    *out = (struct shim_queue){
        .size = vq->vring.num,
        .base = vq->last_avail_idx,
        .started = vq->started,
        .kick_fd = vq->kick_fd,
        .call_fd = vq->call_fd,
        .err_fd = vq->err_fd,
    };
}

void shim_stop(struct shim *shim, uint16_t index)
{
    VuVirtq *vq = vu_get_queue(&shim->dev, index);

    vq->started = false;
    if (vq->kick_fd != -1) {
        close(vq->kick_fd);
    }
    if (vq->call_fd != -1) {
        close(vq->call_fd);
    }
    vq->kick_fd = vq->call_fd = -1;
}

void shim_set_base(struct shim *shim, uint16_t index, uint16_t base)
{
    vu_get_queue(&shim->dev, index)->last_avail_idx = base;
}
