"""nginx on the CDN answers with a script that exists only on the customer's host."""

from lab import Deployment, Lab
from lab.hosts import main
from lab.scripts import PRIVATE_SCRIPT, SCRIPT, Shop, give, script_secrets, show_request, show_search


def run() -> None:
    with Lab() as lab:
        give(lab.customer, "shop.js", SCRIPT)
        deployment = Deployment(lab, (PRIVATE_SCRIPT / "policy.yaml").read_text())
        deployment.serve()
        shop = Shop(lab, lab.cdn, (PRIVATE_SCRIPT / "nginx.conf").read_text(), deployment.spin()).ready()
        for target in ("/quote?item=teapot", "/quote?item=samovar", "/"):
            show_request(shop, deployment.trace, target)
        show_search(lab, "the script's names, coupon and numbers", script_secrets(), lab.customer)


if __name__ == "__main__":
    main(run)
