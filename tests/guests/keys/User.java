// Signs with an RSA key through Java's library, which calls do not serve.
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyFactory;
import java.security.Signature;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Base64;
import java.util.HexFormat;

class User {
    public static void main(String[] arguments) throws Exception {
        var pem = Files.readString(Path.of(arguments[0]));
        var der = Base64.getMimeDecoder().decode(pem.replaceAll("-----[A-Z ]+-----", ""));
        var signature = Signature.getInstance("SHA256withRSA");
        signature.initSign(KeyFactory.getInstance("RSA").generatePrivate(new PKCS8EncodedKeySpec(der)));
        signature.update("a message".getBytes());
        System.out.println(HexFormat.of().formatHex(signature.sign()));
    }
}
