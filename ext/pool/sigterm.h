/* Catches SIGTERM below Python, which goes on showing the default action. So a program's own
   signal.signal replaces this handler, and no main thread has to get round to running it. */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <unistd.h>

static volatile sig_atomic_t sigterm_received, sigterm_pipe, sigterm_process;

static void sigterm_die(void) {
    signal(SIGTERM, SIG_DFL);
    raise(SIGTERM);
    _exit(128 + SIGTERM); /* A container's first process is immune to the signal. */
}

static void sigterm_handle(int number) {
    int saved = errno;
    if (getpid() != sigterm_process) { /* a forked child, which has nothing to drain yet */
        signal(number, SIG_DFL);
        raise(number);
    } else if (write(sigterm_pipe, "", 1) == 1) {
        sigterm_received = 1;
    }
    errno = saved;
}

/* Has the signal write a byte to `pipe`, unless the program has chosen what it does. */
static void sigterm_catch(int pipe) {
    struct sigaction action;
    if (sigaction(SIGTERM, NULL, &action) == 0
        && (action.sa_handler == SIG_DFL || action.sa_handler == sigterm_handle)) {
        sigterm_received &= sigterm_process == getpid();
        sigterm_pipe = pipe;
        sigterm_process = getpid();
        action.sa_handler = sigterm_handle;
        action.sa_flags = SA_RESTART;
        sigaction(SIGTERM, &action, NULL);
    }
}

static void* sigterm_die_after(void* milliseconds) {
    for (intptr_t left = (intptr_t)milliseconds; left > 0; left -= 10) {
        usleep(10000);
    }
    sigterm_die();
    return NULL;
}

/* Waits for that byte. The process then dies within the bound, even if the GIL never comes free. */
static void sigterm_wait(int pipe, intptr_t milliseconds) {
    char byte;
    pthread_t timer;
    ssize_t count;
    while ((count = read(pipe, &byte, 1)) < 0 && errno == EINTR) {
    }
    if (count == 1) {
        sigterm_received = 1;
        pthread_create(&timer, NULL, sigterm_die_after, (void*)milliseconds);
    }
}

static int sigterm_is_received(void) {
    return sigterm_received && sigterm_process == getpid();
}
