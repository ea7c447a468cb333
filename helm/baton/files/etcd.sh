#!/bin/sh
# Starts one member of the chart's etcd. Members keep no volume, so a replaced pod must rejoin as a new member.
set -eu
export ETCDCTL_CACERT=/secrets/etcd-ca.crt ETCDCTL_CERT=/secrets/etcd.crt ETCDCTL_KEY=/secrets/etcd.key
peer=https://$POD.$DOMAIN:2380
members='' others='' state=new
for index in $(seq 0 $((REPLICAS - 1))); do
    name=${POD%-*}-$index
    members=${members:+$members,}$name=https://$name.$DOMAIN:2380
    [ "$name" = "$POD" ] || others=${others:+$others,}https://$name.$DOMAIN:2379
done

# A member has a name in the list only once it has started, so at the first install none is replaced.
if [ ! -d /data/member ] && [ -n "$others" ] && list=$(etcdctl --endpoints "$others" member list 2>/dev/null); then
    earlier=$(echo "$list" | grep -F ", $POD, " | cut -d, -f1)
    [ -z "$earlier" ] || etcdctl --endpoints "$others" member remove "$earlier"
    if [ -n "$earlier" ] || ! echo "$list" | grep -qF "$peer"; then
        # etcd refuses for a few seconds after any change of members.
        for _ in $(seq 30); do
            if etcdctl --endpoints "$others" member add "$POD" --peer-urls "$peer"; then break; fi
            sleep 1
        done
    fi
    state=existing
fi

# etcd 3.6 renamed this flag, and 3.7 dropped the old name.
case $(etcd --version) in
    "etcd Version: 3."[45].*) any_peer_address=--experimental-peer-skip-client-san-verification ;;
    *) any_peer_address=--peer-skip-client-san-verification ;;
esac

exec etcd --name "$POD" --data-dir /data --auto-compaction-retention 1h --logger zap --log-level warn \
    --initial-cluster "$members" --initial-cluster-state "$state" \
    --listen-peer-urls https://0.0.0.0:2380 --initial-advertise-peer-urls "$peer" \
    --listen-client-urls https://0.0.0.0:2379 --advertise-client-urls "https://$POD.$DOMAIN:2379" \
    --listen-metrics-urls http://0.0.0.0:2381 \
    --client-cert-auth --trusted-ca-file "$ETCDCTL_CACERT" --cert-file "$ETCDCTL_CERT" --key-file "$ETCDCTL_KEY" \
    --peer-client-cert-auth --peer-trusted-ca-file "$ETCDCTL_CACERT" --peer-cert-file "$ETCDCTL_CERT" \
    --peer-key-file "$ETCDCTL_KEY" "$any_peer_address"
