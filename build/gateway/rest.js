// An njs module for nginx.conf. Triton's HTTP server reports every error of its JSON parser as INTERNAL, or status 500,
// before a model sees the request. Only the message distinguishes those from a failure of the server.
const JSON_ERROR = /(failed|unable) to parse|attempt to (access|get members)|match true shape|not found in the JSON|size is too large/i;
const FORWARDED_HEADERS = ["Content-Type", "Inference-Header-Content-Length"];

function sendResponse(request, response) {
    if (response.status === 502 || response.status === 504) {
        request.return(503, '{"error": "The gateway lost its connection to Triton."}');
        return;
    }
    const body = response.responseBuffer;
    FORWARDED_HEADERS.forEach((name) => {
        if (response.headersOut[name]) {
            request.headersOut[name] = response.headersOut[name];
        }
    });
    request.return(response.status === 500 && JSON_ERROR.test(body.toString()) ? 400 : response.status, body);
}

function forwardInference(request) {
    // Triton would take an empty body for a binary tensor, and classify an empty text.
    if (request.method === "POST" && !Number(request.variables.content_length)) {
        request.return(400, '{"error": "The request has no body. Send a JSON object."}');
        return;
    }
    // A subrequest inherits the body and the headers of the request.
    request.subrequest(`/triton${request.uri}`, { method: request.method }, (response) => sendResponse(request, response));
}

export default { forwardInference };
