/* Preloaded in the guest. Mooncake asks for 7 retransmissions, after which a real NIC fails the queue pair. Soft-RoCE
 * takes 7 to mean for ever, so there a read from a dead peer would never end. */

#include <dlfcn.h>
#include <infiniband/verbs.h>

enum {
    RETRANSMISSIONS = 6,
    TIMEOUT_EXPONENT = 17, /* 4.096 us times 2 to this power: half a second, as emulation is slow */
};

int ibv_modify_qp(struct ibv_qp *queue_pair, struct ibv_qp_attr *asked, int mask) {
    __typeof__(ibv_modify_qp) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_modify_qp");
    struct ibv_qp_attr given = *asked;
    if (mask & IBV_QP_RETRY_CNT) given.retry_cnt = RETRANSMISSIONS;
    if (mask & IBV_QP_TIMEOUT) given.timeout = TIMEOUT_EXPONENT;
    return real(queue_pair, &given, mask);
}
