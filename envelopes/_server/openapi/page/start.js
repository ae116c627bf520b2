// A browser cannot send a key as it opens a page, so the page asks for one if the document needs it.
async function start() {
  const url = new URL("openapi.json", document.baseURI).href;
  const key = (await fetch(url)).status === 401 ? prompt("This server needs an API key:") : null;
  SwaggerUIBundle({
    url,
    dom_id: "#page",
    tryItOutEnabled: true,
    defaultModelsExpandDepth: -1,
    syntaxHighlight: false, // it stalls on a long answer
    validatorUrl: null, // or the page would send the document's address to swagger.io
    requestInterceptor(request) {
      if (key && !request.headers.Authorization) request.headers.Authorization = `Bearer ${key.trim()}`;
      return request;
    },
  });
}

start();
