/* A bounded multi-producer, multi-consumer queue of slot numbers, after Dmitry Vyukov's design.
 *
 * Each cell's `turn` says whose move it is: `position` for the push at that position, `position + 1` for
 * the pop. A thread claims a position by compare-and-swap and publishes by advancing `turn`.
 *
 * A pop reports an empty ring while the oldest push is half done. So a thread that means to sleep must
 * announce itself and then pop again, and a pusher must look for sleepers after pushing. Publishing and
 * reading `turn` are sequentially consistent so that one of the two always sees the other.
 */
#ifndef IOTPOOL_RING_H
#define IOTPOOL_RING_H

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#define RING_EMPTY (-1)

typedef struct {
    _Atomic uint64_t turn;
    int number;
} ring_cell;

typedef struct {
    ring_cell *cells;
    uint64_t mask;
    _Atomic uint64_t head;
    _Atomic uint64_t tail;
} ring;

/* Empties the ring. No other thread may be using it. */
static inline void ring_clear(ring *self) {
    for (uint64_t position = 0; position <= self->mask; position++)
        atomic_init(&self->cells[position].turn, position);
    atomic_init(&self->head, 0);
    atomic_init(&self->tail, 0);
}

/* Makes room for at least `capacity` numbers. False if memory ran out. */
static inline bool ring_init(ring *self, size_t capacity) {
    size_t size = 2;
    while (size < capacity) size *= 2;
    self->cells = malloc(size * sizeof(ring_cell));
    if (!self->cells) return false;
    self->mask = size - 1;
    ring_clear(self);
    return true;
}

static inline void ring_free(ring *self) { free(self->cells); }

/* The caller keeps no more numbers in circulation than the ring has room for, so this cannot fail. */
static inline void ring_push(ring *self, int number) {
    uint64_t position = atomic_fetch_add(&self->tail, 1);
    ring_cell *cell = &self->cells[position & self->mask];
    /* Waits only if the pop of a whole lap ago was preempted between its claim and its publication. */
    while (atomic_load_explicit(&cell->turn, memory_order_acquire) != position) sched_yield();
    cell->number = number;
    atomic_store(&cell->turn, position + 1);
}

/* The oldest number, or RING_EMPTY. Never waits. */
static inline int ring_pop(ring *self) {
    uint64_t position = atomic_load(&self->head);
    for (;;) {
        ring_cell *cell = &self->cells[position & self->mask];
        int64_t lead = (int64_t)(atomic_load(&cell->turn) - (position + 1));
        if (lead < 0) return RING_EMPTY;
        if (lead > 0) {
            position = atomic_load(&self->head);
        } else if (atomic_compare_exchange_weak(&self->head, &position, position + 1)) {
            int number = cell->number;
            atomic_store_explicit(&cell->turn, position + self->mask + 1, memory_order_release);
            return number;
        }
    }
}

/* Exact when no thread is moving, and never negative. */
static inline int ring_count(ring *self) {
    uint64_t head = atomic_load(&self->head);
    return (int)(atomic_load(&self->tail) - head);
}

#endif
