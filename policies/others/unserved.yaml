version: 1
why: >
  Nothing is made public. These libraries have no bindings, and are listed so that `spin doctor` and refusals can name them.
always: true
bindings:
  - { library: Java, defines: JLI_Launch }
  - { library: Java, defines: JNI_CreateJavaVM, bars: true }
  - { library: BoringSSL or AWS-LC, defines: [CRYPTO_BUFFER_new, RSA_sign_raw] }
  - { library: LibreSSL, defines: [RSA_sign, X509_STORE_load_mem] }
  - { library: OpenSSL 1.1, object: libcrypto.so.1.1*, defines: RSA_sign }
  - { library: NSS, defines: PK11_Sign }
  - { library: Libgcrypt, defines: gcry_pk_sign }
  - { library: Mbed TLS, defines: mbedtls_pk_sign }
  - { library: wolfSSL, defines: wc_RsaSSL_Sign }
  - { library: libsodium, defines: crypto_sign_detached }
