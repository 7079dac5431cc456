# The last guard, for when the computer at home sleeps: at the lease's end the pod deletes itself.
# It is part of the start command, so it needs neither SSH nor us. The key is the pod's own, and
# is reported to be refused by one API or the other, so both are asked until the pod is gone.

# ask NAME CURL_ARGUMENT...: a failure goes to the container's log. The reply may echo the key, so
# only its status does.
ask() {
    name=$1
    shift
    reply=$(echo "Authorization: Bearer $RUNPOD_API_KEY" |
        curl --silent --max-time 30 --header @- --write-out ' %{http_code}' "$@")
    status=${reply##* }
    case $status:$reply in
    2??:*'"errors"'*) echo "lease guard: $name failed ($status, with errors)" ;; # GraphQL's way
    2??:*) echo "lease guard: $name was accepted" ;;
    *) echo "lease guard: $name failed ($status)" ;;
    esac
}

mutation='{"query": "mutation { podTerminate(input: {podId: \"'$RUNPOD_POD_ID'\"}) }"}'
while [ "$(date +%s)" -lt "$LEASE_END" ]; do sleep 5; done
while :; do
    ask "REST DELETE" --request DELETE "$LEASE_API/pods/$RUNPOD_POD_ID"
    ask "GraphQL podTerminate" --header "Content-Type: application/json" --data "$mutation" \
        "$LEASE_GRAPHQL"
    sleep 30
done
