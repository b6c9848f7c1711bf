// Uses a key through Node's libraries, as user.py describes.
const crypto = require("crypto");

const [operation, file, choice, last] = process.argv.slice(2);
const message = Buffer.from("a message");
const text = () => require("fs").readFileSync(file, "utf8");
const privateKey = () =>
  file.endsWith(".der") ? { key: require("fs").readFileSync(file), format: "der", type: "pkcs8" } : { key: text() };
const { RSA_PKCS1_PADDING, RSA_PKCS1_PSS_PADDING, RSA_PKCS1_OAEP_PADDING } = crypto.constants;
const step = (key, part) => crypto.createHmac("sha256", key).update(part).digest();

const operations = {
  sign() {
    const pss = choice === "pss" ? { padding: RSA_PKCS1_PSS_PADDING, saltLength: 32 } : {};
    return crypto.sign(choice === "eddsa" ? null : "sha256", message, { ...privateKey(), ...pss });
  },
  keep() {
    const key = privateKey();
    crypto.sign(choice === "eddsa" ? null : "sha256", message, key);
    return Buffer.from(key.key);
  },
  decrypt() {
    const oaep = { padding: RSA_PKCS1_OAEP_PADDING, oaepHash: "sha256", oaepLabel: Buffer.from("label") };
    const options = choice === "oaep" ? oaep : { padding: RSA_PKCS1_PADDING };
    return crypto.privateDecrypt({ key: text(), ...options }, Buffer.from(last, "hex"));
  },
  hmac() {
    const spell = { whole: text, trimmed: () => text().trim(), part: () => text().slice(0, 20) };
    const key = choice in spell ? spell[choice]() : Buffer.from(text().trim(), choice);
    return crypto.createHmac(last, key).update(message.subarray(0, 2)).update(message.subarray(2)).digest();
  },
  reuse() {
    const secret = text();
    const ways = {
      key: () => step(secret, message),
      "day key": () => step("AWS4" + secret, "20260101"),
      copy: () => Buffer.from("Bearer " + secret),
      hash: () => crypto.createHash("sha256").update(secret).digest(),
      "hashed key": () => step(ways.hash(), message),
    };
    ways.key();
    step(ways["day key"](), "eu-west-1");
    return ways[choice]();
  },
  sigv4() {
    return ["20260101", choice, "s3", "aws4_request", message].reduce(step, "AWS4" + text().trim());
  },
};
console.log(operations[operation]().toString("hex"));
