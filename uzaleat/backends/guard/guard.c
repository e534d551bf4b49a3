/* Names the plugin and the function when native code crashes or exits, which Python cannot do from a signal handler.
   The process then ends with status 1. Nothing is saved: after a crash, no memory can be trusted. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* While a plugin's function runs: the start of the message. Otherwise NULL. */
const char *volatile uz_running;

static const struct {
    int number;
    const char *what;
} CRASHES[] = {
    {SIGSEGV, "crashed with a segmentation fault"},
    {SIGBUS, "crashed with a bus error"},
    {SIGFPE, "crashed with an arithmetic fault, such as a division by zero"},
    {SIGILL, "crashed with an illegal instruction; it may have been compiled for another CPU"},
    {SIGABRT, "aborted, as an uncaught C++ exception or a failed assertion does"},
};
enum { CRASH_COUNT = sizeof CRASHES / sizeof *CRASHES };

static struct sigaction before[CRASH_COUNT];

static void say(const char *text) {
    if (write(STDERR_FILENO, text, strlen(text)) < 0) _exit(1);
}

static void blame(const char *what) {
    const char *who = uz_running;
    if (!who) return;
    if (isatty(STDERR_FILENO)) say("\r\033[K\033[?25h"); /* wipes the progress bar, and shows the cursor that it hid */
    say(who);
    say(what);
    say(". Any earlier checkpoint is unharmed.\n");
    _exit(1);
}

static void on_crash(int number) {
    for (int i = 0; i < CRASH_COUNT; i++)
        if (CRASHES[i].number == number) {
            blame(CRASHES[i].what);
            sigaction(number, &before[i], NULL); /* not a plugin's doing */
            raise(number);
        }
}

static void on_exit_call(void) { blame("ended the program by calling exit"); }

void uz_guard(void) {
    static char stack[1 << 17]; /* a stack overflow leaves no room for the handler */
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    for (int i = 0; i < CRASH_COUNT; i++)
        sigaction(CRASHES[i].number, &(struct sigaction){.sa_handler = on_crash, .sa_flags = SA_ONSTACK}, &before[i]);
    atexit(on_exit_call);
}
