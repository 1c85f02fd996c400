#!/bin/sh
# Adds the CVM's CA to the sandbox's trust stores. boot.sh runs this.
set -eu
ca=/usr/local/share/ca-certificates/umbra.crt
bundle=/etc/ssl/certs/ca-certificates.crt
java=/etc/ssl/umbra.p12

# This does the work of update-ca-certificates in a hundredth of the time.
if ! cmp -s /run/umbra/ca.crt $ca; then
    rm -f $java
    cat /run/umbra/ca.crt >>$bundle
    ln -sf $ca /etc/ssl/certs/umbra.pem
    {
        # openssl would first read the whole bundle, which it does not need.
        ln -sf umbra.pem "/etc/ssl/certs/$(SSL_CERT_FILE=/dev/null openssl x509 -noout -hash -in /run/umbra/ca.crt).0"
        install -D -m 644 /run/umbra/ca.crt $ca
    } &
fi

firefox=/etc/firefox/policies/policies.json
[ -e $firefox ] || echo "{\"policies\": {\"Certificates\": {\"Install\": [\"$ca\"]}}}" | install -D -m 644 /dev/stdin $firefox

# Java reads no PEM. OpenSSL before 3.2 cannot write its format, and Java then uses its own store.
if [ ! -e $java ] || [ -n "$(find $bundle -newer $java)" ]; then
    if openssl pkcs12 -export -nokeys -jdktrust anyExtendedKeyUsage -certpbe NONE -nomac -passout pass: \
        -in $bundle -out /run/java.p12 2>/dev/null; then install -m 644 /run/java.p12 $java; fi
fi
[ -z "${!:-}" ] || wait $!
