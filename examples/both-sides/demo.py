"""One nginx has the CDN's rules, and the customer's key and script. Neither party sees the other's."""

from lab import Deployment, Key, Lab
from lab.hosts import main
from lab.rules import BOTH_SIDES, RULES, annotations, signatures
from lab.scripts import SCRIPT, Shop, give, script_secrets, show_request, show_search


def run() -> None:
    with Lab() as lab:
        key = Key(lab.customer, "P-256")
        give(lab.customer, "shop.js", SCRIPT)
        give(lab.cdn, "rules.conf", RULES)
        deployment = Deployment(lab, (BOTH_SIDES / "policy.yaml").read_text())
        deployment.serve()
        shop = Shop(lab, lab.cdn, (BOTH_SIDES / "nginx.conf").read_text(), deployment.spin(), key).ready()
        for target in ("/", "/quote?item=teapot"):
            for scheme in ("http", "https"):
                show_request(shop, deployment.trace, target, scheme)
        show_search(lab, "the key and the script", key.secret_numbers() | script_secrets(), lab.customer)
        show_search(lab, "the rules", signatures() | annotations(), lab.cdn)
        show_request(shop, deployment.trace, "/wombat-7c41e9a2d85f")


if __name__ == "__main__":
    main(run)
