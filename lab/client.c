// client [OPTIONS] PORT: makes HTTPS requests to this host, each on a new connection, in TLS 1.3 over X25519.
// For each it prints the seconds from connect() to the response, the monotonic time of connect(), and the
// last line of the response.
//
//   -n COUNT   or   -t SECONDS    how many, or for how long; the default is one
//   -c COUNT                      how many at once
//   -s NAME                       the server's name; several take turns
//   -g TARGET, -H HEADER          what to get, and one more header
//   -k GROUP                      another key exchange
//   -r                            resumes one session; without it, each handshake is a full one
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <limits.h>
#include <math.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST = 256 };

static SSL_CTX *context;
static SSL_SESSION *session;
static struct sockaddr_in server = {.sin_family = AF_INET};
static char *get, *names[MOST];
static int name_count;
static long wanted = 1;
static double deadline = INFINITY;

static void require(int success, const char *what) {
    if (success) return;
    fprintf(stderr, "client: %s failed\n", what);
    ERR_print_errors_fp(stderr);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// With `kept`, it prints nothing, and puts the session there.
static void request(const char *name, SSL_SESSION **kept) {
    static const char ok[] = " 200";
    char response[4096] = {0};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    SSL *tls = SSL_new(context);
    SSL_set_fd(tls, fd);
    if (name) SSL_set_tlsext_host_name(tls, name);
    if (session) {
        SSL_SESSION *copy = SSL_SESSION_dup(session);  // OpenSSL uses each only once.
        SSL_set_session(tls, copy);
        SSL_SESSION_free(copy);
    }

    double start = now();
    require(connect(fd, (struct sockaddr *)&server, sizeof server) == 0, "connecting");
    require(SSL_connect(tls) == 1, "the handshake");
    require(SSL_write(tls, get, strlen(get)) > 0, "the request");
    int length = SSL_read(tls, response, sizeof response - 1);
    double elapsed = now() - start;
    require(memcmp(response + strlen("HTTP/1.x"), ok, strlen(ok)) == 0, "the response");
    require(SSL_session_reused(tls) == !!session, "resuming");

    for (int more; (more = SSL_read(tls, response + length, sizeof response - 1 - length)) > 0;) length += more;
    while (strchr("\r\n", response[length - 1])) response[--length] = 0;
    if (kept) *kept = SSL_SESSION_dup(SSL_get0_session(tls));
    else dprintf(1, "%.7f %.7f %s\n", elapsed, start, strrchr(response, '\n') + 1);
    SSL_free(tls);
    close(fd);
}

static void *requests(void *unused) {
    static _Atomic long started;
    for (long number; (number = started++) < wanted && now() < deadline;)
        request(names[name_count ? number % name_count : 0], NULL);
    return unused;
}

int main(int argc, char **argv) {
    const char *target = "/", *header = "Accept: */*", *group = "X25519";
    int at_once = 1, resumes = 0;
    for (int option; (option = getopt(argc, argv, "n:t:c:s:g:H:k:r")) != -1;) {
        require(option != '?' && name_count < MOST, "reading the options");
        if (option == 'n') wanted = atol(optarg);
        if (option == 't') wanted = LONG_MAX, deadline = now() + atof(optarg);
        if (option == 'c') at_once = atoi(optarg);
        if (option == 's') names[name_count++] = optarg;
        if (option == 'g') target = optarg;
        if (option == 'H') header = optarg;
        if (option == 'k') group = optarg;
        if (option == 'r') resumes = 1;
    }
    require(optind == argc - 1 && at_once <= MOST, "reading the arguments");
    server.sin_port = htons(atoi(argv[optind]));
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    require(asprintf(&get, "GET %s HTTP/1.0\r\n%s\r\n\r\n", target, header) > 0, "making the request");

    // OpenSSL checks the handshake's signature regardless. Checking a chain too would only flatter the ratios.
    context = SSL_CTX_new(TLS_client_method());
    require(SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION), "choosing TLS 1.3");
    require(SSL_CTX_set1_groups_list(context, group), "choosing the key exchange");
    if (resumes) request(names[0], &session);

    pthread_t threads[MOST];
    for (int index = 1; index < at_once; index++)
        require(pthread_create(&threads[index], NULL, requests, NULL) == 0, "starting a thread");
    requests(NULL);
    for (int index = 1; index < at_once; index++) pthread_join(threads[index], NULL);
}
