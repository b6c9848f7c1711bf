// client PORT COUNT: makes COUNT HTTPS requests to this host, each on a new connection with a full TLS 1.3
// handshake over X25519, and prints the seconds from each connect() to its response.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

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

static double request(SSL_CTX *context, struct sockaddr_in server) {
    static const char get[] = "GET / HTTP/1.0\r\n\r\n", ok[] = "HTTP/1.1 200";
    char response[4096];
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    SSL *tls = SSL_new(context);
    SSL_set_fd(tls, fd);

    double start = now();
    require(connect(fd, (struct sockaddr *)&server, sizeof server) == 0, "connecting");
    require(SSL_connect(tls) == 1, "the handshake");
    require(SSL_write(tls, get, strlen(get)) > 0, "the request");
    int length = SSL_read(tls, response, sizeof response);
    double elapsed = now() - start;
    require(length >= (int)strlen(ok) && memcmp(response, ok, strlen(ok)) == 0, "the response");

    while (SSL_read(tls, response, sizeof response) > 0) {}
    SSL_free(tls);
    close(fd);
    return elapsed;
}

int main(int argc, char **argv) {
    require(argc == 3, "reading PORT and COUNT");
    struct sockaddr_in server = {
        .sin_family = AF_INET, .sin_port = htons(atoi(argv[1])), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    // OpenSSL checks the handshake's signature regardless. Checking a chain too would only flatter the ratios.
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    require(SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION), "choosing TLS 1.3");
    require(SSL_CTX_set1_groups_list(context, "X25519"), "choosing X25519");
    for (int left = atoi(argv[2]); left > 0; left--) printf("%.7f\n", request(context, server));
}
