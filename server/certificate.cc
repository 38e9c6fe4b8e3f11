#include "server/certificate.h"

#include <memory>

#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "common/text.h"
#include "control/channel.h"
#include "control/network.h"

namespace muster::server {
namespace {

constexpr int64_t kDaySeconds = int64_t{24} * 60 * 60;

template <typename T, typename Free>
std::unique_ptr<T, Free> Own(T* object, Free free) {
  return {object, free};
}

bool AddExtension(X509* certificate, int id, const std::string& value) {
  const auto extension =
      Own(X509V3_EXT_conf_nid(nullptr, nullptr, id, value.c_str()), X509_EXTENSION_free);
  return extension != nullptr && X509_add_ext(certificate, extension.get(), -1) == 1;
}

bool Describe(X509* certificate, const std::string& host) {
  X509_NAME* name = X509_get_subject_name(certificate);
  const auto* common_name = reinterpret_cast<const unsigned char*>(kCertificateName);
  // It dates from yesterday, for hosts whose clocks are behind.
  return X509_set_version(certificate, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
         X509_gmtime_adj(X509_getm_notBefore(certificate), -kDaySeconds) != nullptr &&
         X509_gmtime_adj(X509_getm_notAfter(certificate), 3650 * kDaySeconds) != nullptr &&
         X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, common_name, -1, -1, 0) == 1 &&
         X509_set_issuer_name(certificate, name) == 1 &&
         AddExtension(certificate, NID_subject_alt_name,
                      StrCat("DNS:", kCertificateName, IsNumeric(host) ? ",IP:" : ",DNS:", host));
}

std::string TextOf(BIO* memory) {
  char* data = nullptr;
  const auto size = BIO_get_mem_data(memory, &data);
  return {data, data + size};
}

}  // namespace

absl::StatusOr<Identity> MakeIdentity(const std::string& host) {
  const auto key = Own(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const auto certificate = Own(X509_new(), X509_free);
  const auto key_pem = Own(BIO_new(BIO_s_mem()), BIO_free);
  const auto certificate_pem = Own(BIO_new(BIO_s_mem()), BIO_free);
  if (key && certificate && key_pem && certificate_pem && Describe(certificate.get(), host) &&
      X509_set_pubkey(certificate.get(), key.get()) == 1 &&
      X509_sign(certificate.get(), key.get(), EVP_sha256()) > 0 &&
      PEM_write_bio_X509(certificate_pem.get(), certificate.get()) == 1 &&
      PEM_write_bio_PrivateKey(key_pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) ==
          1) {
    return Identity{TextOf(certificate_pem.get()), TextOf(key_pem.get())};
  }
  return absl::InternalError(StrCat("cannot make a certificate for '", host,
                                    "': ", ERR_error_string(ERR_get_error(), nullptr)));
}

}  // namespace muster::server
