// Wholesale costs and markups are the shop's own business, and only partners know the coupon.
const wholesaleCents = { teapot: 1837.4219, samovar: 20411.7753 };
const partnerCoupon = "kestrel-9f27c1d04be6";

function markupFor(couponGiven) {
    return couponGiven === partnerCoupon ? 1.1370519 : 1.6180339;
}

function quote(r) {
    const unitCostCents = wholesaleCents[r.args.item];
    if (typeof unitCostCents !== "number") {
        return "Not for sale.\n";
    }
    const cents = Math.ceil(unitCostCents * markupFor(r.args.coupon));
    return `One ${r.args.item} is ${cents} cents.\n`;
}

export default { quote };
